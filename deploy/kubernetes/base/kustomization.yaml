# What every model has. Apply an overlay, such as ../offers, and not this.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [settings.yaml, bootstrap.yaml, learner.yaml, scorer.yaml, server.yaml]
