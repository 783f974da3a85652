# Ray on machines that you already have, reached by SSH. Fill in the addresses and the user, and
# from the repository's root, run:
#
#   ray get-auth-token --generate
#   ray up deploy/ray/cluster.yaml
#
# Each machine needs Python 3.11 or later with venv and its headers, GCC 12 or later, and rsync.
cluster_name: paddock
provider:
  type: local
  head_ip: 192.0.2.1
  worker_ips: [192.0.2.2, 192.0.2.3]
auth:
  ssh_user: paddock
  # The head logs in to the other machines with it.
  ssh_private_key: ~/.ssh/id_ed25519
min_workers: 2
max_workers: 2

file_mounts:
  ~/paddock: .
  ~/.ray/auth_token: ~/.ray/auth_token
rsync_exclude: [.git, .venv, build, dist]

# Ray runs each command in a new shell that reads ~/.bashrc.
setup_commands:
  - python3 -m venv ~/venv
  - grep -q venv/bin/activate ~/.bashrc || echo '. ~/venv/bin/activate' >>~/.bashrc
  - pip install --quiet "$HOME/paddock[ray]"

# `ray stop` ends every Ray process on its machine. Without RAY_worker_niceness, workers run at
# nice 15.
head_start_ray_commands:
  - ray stop
  - >-
    RAY_worker_niceness=0 ray start --head --port=6379 --disable-usage-stats
    --object-store-memory=100000000 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - >-
    RAY_worker_niceness=0 ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
    --object-store-memory=100000000
