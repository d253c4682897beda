groups:
  - name: ax
    rules:
      - alert: AxNoLeader
        expr: absent(ax_leader == 1)
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "No server leads the cluster. Check the servers and Redis."}
      - alert: AxServerDown
        expr: up{job="ax"} == 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} does not answer."}
      - alert: AxNoWorkers
        expr: ax_workers{condition="ready"} == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "No worker can take an actor. Check Ray and the workers' logs."}
      - alert: AxWorkerSilent
        expr: ax_workers{condition="silent"} > 0
        for: 30s
        labels: {severity: warning}
        annotations: {summary: "A worker renews its lease but answers no call."}
      - alert: AxWorkLost
        expr: sum(increase(ax_lost_work_total{cause="platform"}[10m])) > 0
        labels: {severity: warning}
        annotations: {summary: "Actors that kept to their limits lost unsaved work. The server's log names them."}
      - alert: AxUnsavedWorkOld
        expr: ax_oldest_unsaved_seconds > 2 * ax_checkpoint_interval_seconds
        for: 2m
        labels: {severity: warning}
        annotations: {summary: "Work has gone unsaved for over twice --checkpoint-every. Check the store and the nodes' CPU."}
      - alert: AxStoreErrors
        expr: sum(increase(ax_store_errors_total[5m])) > 0
        labels: {severity: critical}
        annotations: {summary: "The store fails wakes or saves. Check it, then run `ax check`."}
      - alert: AxSuspendsFailing
        expr: sum(increase(ax_actor_events_total{kind="suspend-failed"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Actors cannot be saved, so they stay in memory and their work is at risk."}
      - alert: AxWakesFailing
        expr: |
          sum(rate(ax_actor_events_total{kind="wake-failed"}[5m]))
            / sum(rate(ax_actor_events_total{kind=~"woke|wake-failed"}[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Over 5% of wakes fail."}
      - alert: AxQueueSlow
        expr: ax_queue_oldest_seconds > 10
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "Actors wait over 10 s for room on a worker. Add nodes or memory."}
      - alert: AxWaitingForSaves
        expr: ax_residents_waiting{reason="save"} > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Actors wait for others to be saved. Add nodes, or raise --checkpoint-every."}
      - alert: AxQueueNearlyFull
        expr: ax_queue_depth / ax_queue_limit > 0.8
        for: 1m
        labels: {severity: warning}
        annotations: {summary: "The queue is near its limit. Callers are refused once they alone fill it."}
      - alert: AxTurnsLate
        expr: ax_turn_delay_seconds > 60
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Parked background work is over a minute late for its timer wake."}
      - alert: AxTraceLinesDropped
        expr: increase(ax_trace_lines_total{outcome="dropped"}[10m]) > 0
        labels: {severity: warning}
        annotations: {summary: "The store is too slow for traces, which now have gaps."}
      - alert: AxProxyLost
        expr: increase(ax_proxies_lost_total[10m]) > 0
        labels: {severity: warning}
        annotations: {summary: "A proxy died or was cut off, and its connections were reset or are on hold."}
      - alert: AxNoProxy
        expr: ax_proxies{condition="ready"} == 0 and on (instance) ax_workers{condition="ready"} > 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "No proxy serves, so actors have no network and no Models. Check the proxies' logs."}
      - alert: AxRedisUnreplicated
        expr: ax_redis_unreplicated == 1
        for: 2m
        labels: {severity: warning}
        annotations: {summary: "No replica of Redis is in step. A fail-over would lose writes, and collection is paused."}
      - alert: AxLostWrites
        expr: ax_lost_writes == 1
        labels: {severity: critical}
        annotations: {summary: "A fail-over of Redis lost writes, and no actor wakes. `ax check` says how to go on."}
      - alert: AxServerErrors
        expr: sum(increase(ax_grpc_calls_total{code=~"UNKNOWN|INTERNAL|DATA_LOSS"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Calls fail inside the server. Its log has the details."}
