apiVersion: apps/v1
kind: Deployment
metadata:
  name: ax
spec:
  replicas: 2 # Both serve. One leads, and the other takes over.
  selector:
    matchLabels: {app: ax}
  template:
    metadata:
      labels: {app: ax}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9464"}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # Or the Service named ax would set AX_ variables.
      terminationGracePeriodSeconds: 180 # For the calls and connections that pass this server.
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: ax}
      initContainers:
        # Brings the image's default root image into the volume, so that nothing is fetched.
        - name: prepare
          image: ax-substrate
          command:
            - sh
            - -ec
            - |
              cp -au /var/lib/ax/cache /volume/
              mkdir -p /volume/home
              ln -sf /etc/ax/token /volume/home/token
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /volume}
      containers:
        - name: ax
          image: ax-substrate
          # A Ray driver must be on a Ray node. Without CPUs, this one gets no workers.
          command:
            - sh
            - -ec
            - |
              ray start --address="$AX_RAY" --num-cpus=0 --node-manager-port=6380 --object-store-memory=83886080
              exec ax up
          envFrom:
            - configMapRef: {name: ax-ray}
            - secretRef: {name: ax-backends}
          env:
            - {name: RAY_AUTH_MODE, value: token}
            - {name: RAY_AUTH_TOKEN, valueFrom: {secretKeyRef: {name: ax, key: ray-token}}}
            - {name: AX_RAY, value: "ax-head-svc:6379"}
            - {name: AX_WORKERS, value: "2"}
            - {name: AX_SLOTS, value: "8"} # Four for each core that a Ray worker's pod requests.
            - {name: AX_IDLE_NODE_TIMEOUT, value: 10m}
            - {name: AX_LISTEN, value: "0.0.0.0:8080"}
            - {name: AX_ROUTER_LISTEN, value: "0.0.0.0:8001"}
            - {name: AX_PROXY_LISTEN, value: "0.0.0.0:8003"} # On the Ray workers' pods.
            - {name: AX_E2B_LISTEN, value: "0.0.0.0:8002"}
            - {name: AX_METRICS_LISTEN, value: "0.0.0.0:9464"}
            - {name: AX_KEY_FILE, value: /etc/ax/key}
            - {name: AX_TLS_CERT, value: /etc/ax-tls/tls.crt}
            - {name: AX_TLS_KEY, value: /etc/ax-tls/tls.key}
          ports:
            - {name: api, containerPort: 8080}
            - {name: router, containerPort: 8001}
            - {name: e2b, containerPort: 8002}
            - {name: metrics, containerPort: 9464}
          startupProbe: {httpGet: {path: /metrics, port: metrics}, periodSeconds: 5, failureThreshold: 60}
          readinessProbe: {httpGet: {path: /healthz, port: api, scheme: HTTPS}, periodSeconds: 2}
          # The Ray node ends when it loses its head. A restart joins the new one.
          livenessProbe: {tcpSocket: {port: 6380}}
          lifecycle:
            preStop: {exec: {command: [sleep, "5"]}} # Until the Service has stopped sending to this pod.
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
            - {name: state, mountPath: /var/lib/ax}
            - {name: secrets, mountPath: /etc/ax}
            - {name: tls, mountPath: /etc/ax-tls}
      volumes:
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory}}
        - {name: state, emptyDir: {}}
        - {name: secrets, secret: {secretName: ax, defaultMode: 288}} # 0440
        - {name: tls, secret: {secretName: ax-tls, defaultMode: 288}}
---
apiVersion: v1
kind: Service
metadata:
  name: ax
spec:
  selector: {app: ax}
  ports:
    - {name: api, port: 8080, targetPort: api}
    - {name: router, port: 8001, targetPort: router}
    - {name: e2b, port: 8002, targetPort: e2b}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: ax
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: ax}
