# From the repository's root:
#
#   ray up cluster/ray-launcher.yaml
#   ray dashboard cluster/ray-launcher.yaml &
#   RAY_API_SERVER_ADDRESS=http://127.0.0.1:8265 cluster/submit.sh configs/opt-175b.yaml \
#       --source s3://BUCKET/opt-175b --destination s3://BUCKET/opt-175b-tp8-pp12 --workers 64
#
# --workers asks the autoscaler for nodes. They share no disk, so source and destination are on S3, and the nodes'
# instance profile needs access to the bucket.
cluster_name: streamconv
max_workers: 8
idle_timeout_minutes: 5
auth_mode: token
provider:
  type: aws
  region: us-west-2
auth:
  ssh_user: ubuntu
docker:
  image: rayproject/ray:2.61.0-py311
  container_name: ray
head_node_type: head
available_node_types:
  head:
    resources: { CPU: 0 }
    node_config: { InstanceType: m6i.xlarge }
  worker:
    min_workers: 0
    max_workers: 8
    resources: {}
    node_config:
      InstanceType: m6in.4xlarge
      InstanceMarketOptions: { MarketType: spot }
file_mounts:
  ~/streamconv: .
rsync_filter: [.gitignore]
setup_commands:
  - pip install "$HOME/streamconv[ray,s3]"
