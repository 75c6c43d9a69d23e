# Example alert rules for the collector's /metrics. List this file under `rule_files` in prometheus.yml.
# Collectors that share a store export the same fleet metrics, so the rules deduplicate them with `max` or `min`.
groups:
  - name: edgesketch-fleet
    rules:
      - alert: EdgesketchEvent
        expr: max by (gateway, device, kind) (edgesketch_open_events) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.gateway }} {{ $labels.device }} has raised a {{ $labels.kind }} event."
      - alert: EdgesketchGatewayOffline
        expr: min by (gateway) (edgesketch_gateway_online) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.gateway }} is offline, or its reports have stopped."
      - alert: EdgesketchOddStream
        expr: max by (gateway, device) (edgesketch_stream_oddness) > 1
        for: 6h
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.gateway }} {{ $labels.device }} is unlike its peers."
      - alert: EdgesketchReadingsUncounted
        expr: max by (gateway) (delta(edgesketch_gateway_uncounted_readings[1d])) > 0
        for: 15m
        labels: {severity: info}
        annotations:
          summary: "Reports from {{ $labels.gateway }} are missing or overlap. Was the store or its card restored?"

  - name: edgesketch-collector
    rules:
      - alert: EdgesketchCollectorDown
        expr: absent(edgesketch_broker_connected)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No collector answers.
      - alert: EdgesketchCollectorCutOff
        expr: edgesketch_broker_connected == 0 or edgesketch_store_writable == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot reach its broker or write to its store. Gateways keep their reports."
      - alert: EdgesketchMessagesRefused
        expr: increase(edgesketch_messages_total{outcome=~"set_aside|refused"}[1h]) > 0
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.instance }} could not use some messages. The fleet's page and its log say why."
