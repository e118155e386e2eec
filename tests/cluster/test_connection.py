import socket

import pytest
from ray._private.utils import check_version_info

from autotune.cluster.connection import ray_cluster
from trainer.errors import InputError


def test_a_cluster_of_another_ray_version_is_named_with_ours(monkeypatch):
    theirs = {"ray_version": "2.9.3", "python_version": "3.10.4"}
    monkeypatch.setattr("ray.init", lambda **_: check_version_info(theirs, "node 127.0.0.1"))
    wording = r"(?s)cannot join.*mismatch.*Ray: 2\.9\.3\s+Python: 3\.10\.4.*Ray: 2\.\d+"
    with (
        socket.create_server(("127.0.0.1", 0)) as head,
        pytest.raises(InputError, match=wording),
        ray_cluster(f"127.0.0.1:{head.getsockname()[1]}"),
    ):
        pass
