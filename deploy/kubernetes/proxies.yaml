# The router on the Ray workers' pods. Its connections outlive the servers.
apiVersion: v1
kind: Service
metadata:
  name: ax-proxies
spec:
  selector: {app: ax-node}
  ports:
    - {name: router, port: 8003, targetPort: proxy}
