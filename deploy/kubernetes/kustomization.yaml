apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: ax
resources: [namespace.yaml, ray-cluster.yaml, servers.yaml, proxies.yaml, network-policy.yaml]
configurations: [ray-cluster-fields.yaml]
images:
  - {name: ax-substrate, newTag: 0.1.0} # Add newName, for your registry.
generatorOptions:
  disableNameSuffixHash: true
configMapGenerator:
  - name: ax-files
    files: [drain.py]
    # Unless the head finds this in its HOME, it probes the clouds' metadata addresses.
    literals: ["ray_bootstrap_config.yaml={}"]
  - name: ax-ray
    literals:
      - RAY_USAGE_STATS_ENABLED=0
      # Even when they are off, a head reports that they are.
      - RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9
      # We pack by memory ourselves, and sandboxes inherit the other two.
      - RAY_memory_monitor_refresh_ms=0
      - RAY_worker_niceness=0
      - RAY_worker_oom_score_adjustment=0
