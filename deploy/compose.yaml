# One machine. docs/reference/deploy.md says how to make the .env file that this needs.
name: ax

services:
  ax:
    image: ax-substrate:0.1.0
    build: {context: .., dockerfile: deploy/Dockerfile}
    command: [ax, up]
    init: true
    restart: unless-stopped
    stop_grace_period: 10m # It suspends every actor first.
    environment:
      AX_LISTEN: 0.0.0.0:8080
      AX_ROUTER_LISTEN: 0.0.0.0:8001
      AX_E2B_LISTEN: 0.0.0.0:8002
      AX_METRICS_LISTEN: 0.0.0.0:9464
      AX_TLS_IN_FRONT: "true" # The ports are published on the host's loopback only.
      AX_REDIS: redis://:${REDIS_PASSWORD:?see docs/reference/deploy.md}@redis:6379
      AX_STORE: s3://snapshots/ax
      AWS_ENDPOINT_URL: http://seaweedfs:8333
      AWS_ACCESS_KEY_ID: ax
      AWS_SECRET_ACCESS_KEY: ${S3_SECRET:?see docs/reference/deploy.md}
      AWS_DEFAULT_REGION: us-east-1
    ports: ["127.0.0.1:8080:8080", "127.0.0.1:8001:8001", "127.0.0.1:8002:8002"]
    volumes: ["ax:/var/lib/ax"]
    shm_size: 256m
    cap_drop: [ALL]
    # Workers make user namespaces, and mount overlays and a /proc in them.
    security_opt: [no-new-privileges=true, seccomp=unconfined, apparmor=unconfined, systempaths=unconfined]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8080/healthz')"]
      interval: 10s
      start_period: 2m
    depends_on:
      redis: {condition: service_healthy}
      bucket: {condition: service_completed_successfully}

  redis:
    image: redis:8.2
    command:
      - redis-server
      - --bind
      - 0.0.0.0
      - --requirepass
      - ${REDIS_PASSWORD}
      - --appendonly
      - "yes"
      - --appendfsync
      - always
      - --maxmemory-policy
      - noeviction
    restart: unless-stopped
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD}
    volumes: ["redis:/data"]
    healthcheck:
      test: [CMD, redis-cli, -e, -h, 127.0.0.1, ping]
      interval: 2s
      retries: 300

  seaweedfs:
    image: chrislusf/seaweedfs:4.18
    entrypoint: [weed]
    command:
      - server
      - -dir=/data
      # Only the S3 port asks for a key, so the others stay on the container's loopback.
      - -ip=127.0.0.1
      - -ip.bind=127.0.0.1
      - -master.telemetry=false
      - -master.volumeSizeLimitMB=1024
      - -volume.max=0
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port.iceberg=0
      - -s3.localSocket=/data/s3.sock
      - -filer.localSocket=/data/filer.sock
    restart: unless-stopped
    environment:
      AWS_ACCESS_KEY_ID: ax
      AWS_SECRET_ACCESS_KEY: ${S3_SECRET}
    volumes: ["seaweedfs:/data"]
    healthcheck:
      test: [CMD, curl, -fsS, "http://127.0.0.1:8333/healthz"]
      interval: 2s
      retries: 300

  # Makes the bucket, and has SeaweedFS sync each write to it, which it does not by default.
  bucket:
    image: chrislusf/seaweedfs:4.18
    network_mode: service:seaweedfs
    entrypoint: [sh, -c]
    command:
      - |
        weed shell -master=127.0.0.1:9333 <<END
        s3.bucket.create -name snapshots
        fs.configure -locationPrefix=/buckets/snapshots/ -fsync -apply
        END
    depends_on:
      seaweedfs: {condition: service_healthy}

  prometheus:
    image: prom/prometheus:v3.5.0
    entrypoint: [prometheus]
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --web.listen-address=0.0.0.0:9090
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]

  grafana:
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?see docs/reference/deploy.md}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/ax.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana

volumes:
  ax:
  redis:
  seaweedfs:
  prometheus:
  grafana:
