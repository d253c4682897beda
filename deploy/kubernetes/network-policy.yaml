# Ray's ports and the workers' are for this namespace alone.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: inside
spec:
  podSelector: {}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: servers
spec:
  podSelector:
    matchLabels: {app: ax}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8080}, {port: 8001}, {port: 8002}, {port: 9464}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: proxies
spec:
  podSelector:
    matchLabels: {app: ax-node}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8003}]
