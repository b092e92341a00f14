apiVersion: apps/v1
kind: Deployment
metadata: { name: deepgbm-scorer }
spec:
  replicas: 2 # at most one for each partition
  selector: { matchLabels: { app: deepgbm-scorer } }
  template:
    metadata:
      labels: { app: deepgbm-scorer }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "8000" }
    spec:
      securityContext: { runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001, seccompProfile: { type: RuntimeDefault } }
      enableServiceLinks: false # a service named deepgbm-* would set DEEPGBM_* variables
      terminationGracePeriodSeconds: 30 # above --stop-seconds
      containers:
        - name: scorer
          image: deepgbm-stream:0.1.0-online
          command: [deepgbm, score, $(MODEL)]
          envFrom: [{ configMapRef: { name: deepgbm } }, { secretRef: { name: deepgbm } }]
          resources:
            requests: { cpu: "1", memory: 512Mi }
            limits: { memory: 2Gi }
          securityContext: { readOnlyRootFilesystem: true, allowPrivilegeEscalation: false, capabilities: { drop: [ALL] } }
          ports: [{ name: metrics, containerPort: 8000 }]
          startupProbe: { httpGet: { path: /livez, port: metrics }, periodSeconds: 5, failureThreshold: 60 }
          livenessProbe: { httpGet: { path: /livez, port: metrics }, timeoutSeconds: 5 }
          readinessProbe: { httpGet: { path: /readyz, port: metrics }, timeoutSeconds: 5 }
          volumeMounts: [{ name: tmp, mountPath: /tmp }]
      volumes: [{ name: tmp, emptyDir: {} }]
