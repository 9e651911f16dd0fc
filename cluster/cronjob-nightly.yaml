# A nightly job on a standing Ray cluster. KubeRay's own RayCronJob lets runs overlap, so this is a plain CronJob.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: streamconv-nightly
spec:
  schedule: "0 2 * * *"
  concurrencyPolicy: Forbid
  startingDeadlineSeconds: 3600
  jobTemplate:
    spec:
      backoffLimit: 2
      activeDeadlineSeconds: 14400
      template:
        spec:
          restartPolicy: Never
          containers:
            - name: submit
              image: streamconv
              workingDir: /opt/streamconv
              command: [cluster/submit.sh, configs/nightly-reshard.yaml]
              env:
                - { name: RAY_API_SERVER_ADDRESS, value: "http://raycluster-head-svc:8265" }
                - { name: RAY_AUTH_MODE, value: token }
                - name: RAY_AUTH_TOKEN
                  valueFrom:
                    secretKeyRef: { name: raycluster, key: auth_token }
