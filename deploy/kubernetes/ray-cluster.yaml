apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: ax
spec:
  rayVersion: 2.61.0
  # Without the autoscaler, the leader's requests for nodes do nothing.
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
    # A node with a worker is never idle, so this counts from when the leader has emptied it.
    idleTimeoutSeconds: 60
    envFrom:
      - configMapRef: {name: ax-ray}
    env:
      - {name: RAY_AUTH_MODE, value: token}
      - {name: RAY_AUTH_TOKEN, valueFrom: {secretKeyRef: {name: ax, key: ray-token}}}
    securityContext:
      allowPrivilegeEscalation: false
      readOnlyRootFilesystem: true
      capabilities: {drop: [ALL]}
    volumeMounts:
      - {name: tmp, mountPath: /tmp}
      # Only this container gets the service account's token, with which it resizes the RayCluster.
      - {name: api-access, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
  headGroupSpec:
    rayStartParams:
      num-cpus: "0" # A node without CPUs gets no workers.
      include-dashboard: "false"
      disable-usage-stats: "true"
      object-store-memory: "83886080"
    template:
      spec:
        automountServiceAccountToken: false
        securityContext:
          runAsNonRoot: true
          runAsUser: 1000
          runAsGroup: 1000
          seccompProfile: {type: RuntimeDefault}
        containers:
          - name: ray
            image: ax-substrate
            envFrom:
              - configMapRef: {name: ax-ray}
            env:
              - {name: HOME, value: /home/ax}
              - {name: RAY_AUTH_MODE, value: token}
              - {name: RAY_AUTH_TOKEN, valueFrom: {secretKeyRef: {name: ax, key: ray-token}}}
            ports:
              - {name: gcs-server, containerPort: 6379}
            # KubeRay's own probes need wget and Ray's dashboard.
            startupProbe: {tcpSocket: {port: 6379}, periodSeconds: 2, failureThreshold: 90}
            readinessProbe: {tcpSocket: {port: 6379}}
            livenessProbe: {tcpSocket: {port: 6379}, failureThreshold: 6}
            resources:
              requests: {cpu: 250m, memory: 2Gi}
              limits: {memory: 2Gi}
            securityContext:
              allowPrivilegeEscalation: false
              readOnlyRootFilesystem: true
              capabilities: {drop: [ALL]}
            volumeMounts:
              - {name: tmp, mountPath: /tmp}
              - {name: files, mountPath: /home/ax/ray_bootstrap_config.yaml, subPath: ray_bootstrap_config.yaml}
        volumes:
          - {name: tmp, emptyDir: {}}
          - {name: files, configMap: {name: ax-files}}
          - name: api-access
            projected:
              sources:
                - serviceAccountToken: {path: token}
                - configMap: {name: kube-root-ca.crt, items: [{key: ca.crt, path: ca.crt}]}
  workerGroupSpecs:
    - groupName: sandboxes
      replicas: 2
      minReplicas: 1
      maxReplicas: 100
      rayStartParams:
        num-cpus: "4"
        node-manager-port: "6380"
        object-store-memory: "83886080"
      template:
        metadata:
          labels: {app: ax-node}
        spec:
          automountServiceAccountToken: false
          terminationGracePeriodSeconds: 1200 # To suspend its actors, and then 600 for its proxy to drain.
          hostUsers: false # Kubernetes unmasks /proc only in a user namespace.
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            runAsGroup: 1000
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: ray
              image: ax-substrate
              envFrom:
                - configMapRef: {name: ax-ray}
              env:
                - {name: RAY_AUTH_MODE, value: token}
                - {name: RAY_AUTH_TOKEN, valueFrom: {secretKeyRef: {name: ax, key: ray-token}}}
                # For the drain.
                - {name: AX_SERVER, value: "https://ax:8080"}
                - {name: AX_TOKEN, valueFrom: {secretKeyRef: {name: ax, key: token}}}
                - {name: AX_CA_FILE, value: /etc/ax-ca/ca.crt}
              ports:
                - {name: proxy, containerPort: 8003}
              lifecycle:
                preStop: {exec: {command: [python, /etc/ax-files/drain.py]}}
              startupProbe: {tcpSocket: {port: 6380}, periodSeconds: 2, failureThreshold: 90}
              readinessProbe: {tcpSocket: {port: 8003}, periodSeconds: 2} # An emptied node has no proxy.
              livenessProbe: {tcpSocket: {port: 6380}, failureThreshold: 6}
              resources:
                requests: {cpu: "4", memory: 16Gi, ephemeral-storage: 40Gi}
                limits: {memory: 16Gi}
              securityContext:
                allowPrivilegeEscalation: false
                readOnlyRootFilesystem: true
                capabilities: {drop: [ALL]}
                # Workers make user namespaces, and mount overlays and a /proc in them.
                procMount: Unmasked
                seccompProfile: {type: Unconfined}
                appArmorProfile: {type: Unconfined}
              volumeMounts:
                - {name: tmp, mountPath: /tmp}
                - {name: state, mountPath: /var/lib/ax}
                - {name: files, mountPath: /etc/ax-files}
                - {name: ca, mountPath: /etc/ax-ca}
          volumes:
            - {name: tmp, emptyDir: {}}
            - {name: state, emptyDir: {}}
            - {name: files, configMap: {name: ax-files}}
            - {name: ca, secret: {secretName: ax-tls, items: [{key: ca.crt, path: ca.crt}]}}
