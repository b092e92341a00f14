# kubectl apply --kustomize deploy/kubernetes/offers
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
namePrefix: offers-
labels: [{ pairs: { app.kubernetes.io/instance: offers }, includeSelectors: true }]
configMapGenerator:
  - name: deepgbm
    behavior: merge
    literals:
      - MODEL=s3://models/offers
      - TABLE=/data/history.csv
      - DEEPGBM_MODEL_NAME=offers
      - DEEPGBM_LABEL=bought
      - DEEPGBM_ID=offer
      - DEEPGBM_EVENTS=offers
      - DEEPGBM_PREDICTIONS=offers.predictions
