apiVersion: 1
providers:
  - name: rollout
    folder: Rollouts
    type: file
    options:
      path: /etc/grafana/dashboards
