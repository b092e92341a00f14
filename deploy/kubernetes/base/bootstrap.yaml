# Run once. The claim deepgbm-table holds your tables.
apiVersion: batch/v1
kind: Job
metadata: { name: deepgbm-bootstrap }
spec:
  backoffLimit: 0
  template:
    spec:
      restartPolicy: Never
      securityContext: { runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001, seccompProfile: { type: RuntimeDefault } }
      enableServiceLinks: false # a service named deepgbm-* would set DEEPGBM_* variables
      containers:
        - name: bootstrap
          image: deepgbm-stream:0.1.0
          command: [deepgbm, bootstrap, $(TABLE), --out, $(MODEL)]
          envFrom: [{ configMapRef: { name: deepgbm } }, { secretRef: { name: deepgbm } }]
          resources:
            requests: { cpu: "2", memory: 2Gi }
            limits: { memory: 4Gi }
          securityContext: { readOnlyRootFilesystem: true, allowPrivilegeEscalation: false, capabilities: { drop: [ALL] } }
          volumeMounts: [{ name: tmp, mountPath: /tmp }, { name: table, mountPath: /data, readOnly: true }]
      volumes: [{ name: tmp, emptyDir: {} }, { name: table, persistentVolumeClaim: { claimName: deepgbm-table } }]
