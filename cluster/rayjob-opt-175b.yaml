# A one-off on a cluster of its own:  kubectl apply -f cluster/rayjob-opt-175b.yaml
# Each retry is a new cluster, which finds the journal on the volume and carries on.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: streamconv-opt-175b
spec:
  entrypoint: python -m streamconv run /opt/streamconv/configs/opt-175b.yaml
  backoffLimit: 3
  activeDeadlineSeconds: 14400
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
      template:
        spec:
          containers:
            - name: head
              image: streamconv
              resources:
                requests: { cpu: "2", memory: 8Gi }
                limits: { memory: 8Gi }
              volumeMounts: &mounts
                - { name: checkpoints, mountPath: /checkpoints }
          volumes: &volumes
            - name: checkpoints
              persistentVolumeClaim: { claimName: checkpoints } # ReadWriteMany
    workerGroupSpecs:
      - groupName: workers
        replicas: 4
        minReplicas: 4
        maxReplicas: 4
        rayStartParams:
          num-cpus: "8"
        template:
          spec:
            containers:
              - name: worker
                image: streamconv
                resources:
                  requests: { cpu: "8", memory: 8Gi }
                  limits: { memory: 8Gi }
                volumeMounts: *mounts
            volumes: *volumes
