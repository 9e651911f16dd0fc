"""A real Ray cluster of several nodes on this machine. The caller's environment keeps it on loopback."""

import atexit
import contextlib
import os
import signal
import time

import psutil
from ray.autoscaler.v2.sdk import get_cluster_status
from ray.cluster_utils import Cluster

NODE = {"num_cpus": 1, "num_gpus": 1, "object_store_memory": 80 << 20, "node_ip_address": "127.0.0.1"}
assert os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
cluster = Cluster(enable_token_auth=True)
nodes, frozen = {}, []


def start(dashboard_port, agent_port):
    dashboard = {"include_dashboard": True, "dashboard_host": "127.0.0.1", "dashboard_port": dashboard_port}
    cluster.add_node(**NODE, **dashboard, dashboard_agent_listen_port=agent_port)
    atexit.register(lambda: (thaw(), cluster.shutdown()))
    add("first", resources={"volume": 1})
    add("second")
    return cluster.address


def add(name, **options):
    nodes[name] = cluster.add_node(**NODE, **options, dashboard_agent_listen_port=0)
    return nodes[name].node_id[:8]


def remove(name):
    """As a power cut would."""
    _signal(_processes(name), signal.SIGKILL)
    cluster.remove_node(nodes.pop(name), allow_graceful=False)


def kill_worker(name):
    actors = [process for process in _processes(name) if _title(process).startswith("ray::Actor")]
    _signal(actors, signal.SIGKILL)
    return len(actors)


def freeze(name):
    frozen.extend(_processes(name))
    _signal(frozen, signal.SIGSTOP)


def thaw():
    _signal(frozen, signal.SIGCONT)
    frozen.clear()


def wait_for_demand(resource):
    """Until the autoscaler is asked for a node with that resource."""

    def is_asked():
        demands = get_cluster_status(cluster.address).resource_demands.ray_task_actor_demand
        return any(resource in count.bundle for demand in demands for count in demand.bundles_by_count)

    return _eventually(is_asked)


def wait_for_work(name):
    def has_written():
        actors = [process for process in _processes(name) if _title(process).startswith("ray::Actor")]
        return any(actor.io_counters().write_chars > 1 << 20 for actor in actors)

    return _eventually(has_written)


def _eventually(condition):
    for _ in range(1000):
        if condition():
            return True
        time.sleep(0.1)
    return False


def _processes(name):
    raylet = psutil.Process(nodes[name].all_processes["raylet"][0].process.pid)
    return [raylet, *raylet.children(recursive=True)]


def _title(process):
    with contextlib.suppress(psutil.Error):
        return " ".join(process.cmdline())
    return ""


def _signal(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)
