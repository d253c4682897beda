# A web server with a Secret in its environment. The Gateway names its port and allows no egress.
#   ax tunnel task web
apiVersion: v1
kind: Secret
metadata:
  name: greeting
stringData:
  text: hello from a Secret
---
apiVersion: ax.io/v1alpha1
kind: Gateway
metadata:
  name: web
spec:
  listeners:
    - name: http
      port: 8000
      protocol: HTTP
---
apiVersion: ax.io/v1alpha1
kind: Task
metadata:
  name: web
spec:
  gateway:
    name: web
  env:
    - name: GREETING
      valueFrom:
        secretKeyRef: {name: greeting, key: text}
  command: [sh, -c, 'echo "$GREETING" > index.html && exec python3 -m http.server 8000']
