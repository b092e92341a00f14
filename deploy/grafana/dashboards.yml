apiVersion: 1
providers:
  - { name: deepgbm, type: file, options: { path: /dashboards } }
