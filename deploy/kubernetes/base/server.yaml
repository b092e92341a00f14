apiVersion: apps/v1
kind: StatefulSet # for the outbox of --events, which must outlast its pod
metadata: { name: deepgbm-server }
spec:
  replicas: 2
  serviceName: deepgbm-server
  podManagementPolicy: Parallel
  selector: { matchLabels: { app: deepgbm-server } }
  template:
    metadata:
      labels: { app: deepgbm-server }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "8000" }
    spec:
      securityContext: { runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001, seccompProfile: { type: RuntimeDefault } }
      enableServiceLinks: false # a service named deepgbm-* would set DEEPGBM_* variables
      terminationGracePeriodSeconds: 30 # above --stop-seconds
      containers:
        - name: server
          image: deepgbm-stream:0.1.0-online
          command: [deepgbm, serve, $(MODEL), --host, 0.0.0.0, --port, "8080"]
          envFrom: [{ configMapRef: { name: deepgbm } }, { secretRef: { name: deepgbm } }]
          resources:
            requests: { cpu: "1", memory: 512Mi }
            limits: { memory: 2Gi }
          securityContext: { readOnlyRootFilesystem: true, allowPrivilegeEscalation: false, capabilities: { drop: [ALL] } }
          ports: [{ name: http, containerPort: 8080 }, { name: metrics, containerPort: 8000 }]
          lifecycle: { preStop: { exec: { command: [sleep, "4"] } } } # until the service no longer sends it callers
          startupProbe: { httpGet: { path: /livez, port: metrics }, periodSeconds: 5, failureThreshold: 60 }
          livenessProbe: { httpGet: { path: /livez, port: metrics }, timeoutSeconds: 5 }
          readinessProbe: { httpGet: { path: /readyz, port: metrics }, timeoutSeconds: 5 }
          env: [{ name: DEEPGBM_OUTBOX_DIR, value: /outbox }]
          volumeMounts: [{ name: tmp, mountPath: /tmp }, { name: outbox, mountPath: /outbox }]
      volumes: [{ name: tmp, emptyDir: {} }]
  volumeClaimTemplates:
    - metadata: { name: outbox }
      spec: { accessModes: [ReadWriteOnce], resources: { requests: { storage: 2Gi } } }
---
apiVersion: v1
kind: Service
metadata: { name: deepgbm-server }
spec:
  selector: { app: deepgbm-server }
  ports: [{ name: http, port: 80, targetPort: http }]
