apiVersion: v1
kind: Namespace
metadata:
  name: ax
  labels:
    # The baseline level forbids the unconfined profiles that workers need. No pod here is privileged.
    pod-security.kubernetes.io/enforce: privileged
