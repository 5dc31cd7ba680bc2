# Prometheus rules. They expect the labels that the chart's PodMonitors give.
groups:
  - name: envshard
    rules:
      - alert: EnvShardSetDegraded
        expr: >-
          envshard_set_condition{condition="Degraded"} == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            The set {{ $labels.set_namespace }}/{{ $labels.set }} is degraded; see kubectl describe ess.
      - alert: EnvShardNoShardReady
        expr: >-
          envshard_set_shards{state="ready"} == 0
          and ignoring (state) envshard_set_shards{state="wanted"} > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: >-
            The set {{ $labels.set_namespace }}/{{ $labels.set }} has no ready shard, so its trainers wait; see kubectl describe ess.
      - alert: EnvShardPodRestarted
        expr: >-
          changes(envshard_start_time_seconds[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: >-
            The container of {{ $labels.namespace }}/{{ $labels.pod }} was killed or crashed; see kubectl describe pod.
      - alert: EnvShardEpisodesLost
        expr: >-
          sum by (namespace, envshard_dev_set) (increase(envshard_episodes_lost_total{cause="shard"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: >-
            Trainers have lost episodes with shards of {{ $labels.namespace }}/{{ $labels.envshard_dev_set }}; their logs say why.
      - alert: EnvShardGatewayDied
        expr: >-
          sum by (namespace, envshard_dev_set) (increase(envshard_abandoned_gateway_slots_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: >-
            The gateway of {{ $labels.namespace }}/{{ $labels.envshard_dev_set }} vanished with episodes under way, which no successor has adopted.
      - alert: EnvShardWorkersRestarting
        expr: >-
          sum by (namespace, envshard_dev_set) (increase(envshard_worker_restarts_total[15m])) > 5
        labels: {severity: warning}
        annotations:
          summary: >-
            Workers of {{ $labels.namespace }}/{{ $labels.envshard_dev_set }} keep crashing or timing out; see envshard logs.
      - alert: EnvShardEnvErrors
        expr: >-
          sum by (namespace, envshard_dev_set) (rate(envshard_errors_total[5m]))
          > 0.05 * sum by (namespace, envshard_dev_set) (rate(envshard_env_call_seconds_count[5m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            Over 5% of the env calls of {{ $labels.namespace }}/{{ $labels.envshard_dev_set }} raise; see envshard logs.
      - alert: EnvShardClientsWaiting
        expr: >-
          max by (namespace, envshard_dev_set) (envshard_slots_wanted{envshard_dev_set!=""}) > 0
        for: 15m
        labels: {severity: info}
        annotations:
          summary: >-
            Clients of {{ $labels.namespace }}/{{ $labels.envshard_dev_set }} wait for slots; envshard status shows who holds them.
      - alert: EnvShardGatewayLosesEpisodes
        expr: >-
          sum by (namespace, envshard_dev_gateway) (increase(envshard_gateway_lost_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: >-
            The gateway of {{ $labels.namespace }}/{{ $labels.envshard_dev_gateway }} has lost episodes; see envshard logs.
      - alert: EnvShardOperatorFailing
        expr: >-
          sum(rate(envshard_operator_reconciles_total{result="error"}[5m]))
          > sum(rate(envshard_operator_reconciles_total{result="ok"}[5m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            Most of the operator's reconciles fail; see its log.
      - alert: EnvShardOperatorDown
        expr: >-
          absent(envshard_operator_reconciles_total)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            No EnvShard operator is being scraped, so sets neither change nor wake.
