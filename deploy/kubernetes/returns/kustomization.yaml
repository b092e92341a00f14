# kubectl apply --kustomize deploy/kubernetes/returns
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
namePrefix: returns-
labels: [{ pairs: { app.kubernetes.io/instance: returns }, includeSelectors: true }]
configMapGenerator:
  - name: deepgbm
    behavior: merge
    literals:
      - MODEL=s3://models/returns
      - TABLE=/data/orders.parquet
      - DEEPGBM_MODEL_NAME=returns
      - DEEPGBM_LABEL=returned
      - DEEPGBM_ID=order
      - DEEPGBM_EVENTS=orders
      - DEEPGBM_PREDICTIONS=orders.predictions
      - DEEPGBM_LABELS=returns
      - DEEPGBM_LABEL_WAIT=30d
      - DEEPGBM_DEFAULT_LABEL=0
replicas: [{ name: deepgbm-learner, count: 1 }]
