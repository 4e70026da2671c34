import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest

import pyro_chaos as pc
from pyro_chaos.data import datasets


@pytest.fixture
def host(monkeypatch, tmp_path):
    """A server on loopback in place of the real one, and an empty cache."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.asked.append(self.path)
            self.send_response(404 if server.body is None else 200)
            self.end_headers()
            self.wfile.write(server.body or b"")

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.body = [], None
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setattr(datasets, "_HOST", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(datasets.pooch, "os_cache", lambda _: tmp_path / "cache")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("PYRO_CHAOS_DATA", str(tmp_path))
        yield server
        server.shutdown()


def test_the_film_is_its_markers_angles_on_exact_rods(shared_data):
    data = pc.datasets.filmed_double_pendulum(runs=3).isel(trajectory=0)
    raw = np.loadtxt(shared_data / "filmed_double_pendulum/3.csv", delimiter=",")
    down, side = np.diff(raw.reshape(-1, 3, 2), axis=1).T
    angle = np.arctan2(side, down).T
    arms = np.array([[0.091], [0.070]]) * np.stack([np.sin(angle), -np.cos(angle)], axis=-1)
    np.testing.assert_allclose(data["position"], arms.cumsum(axis=1), atol=1e-12)
    assert data["time"][500] == 1.0


def test_the_driven_pendulum_is_its_encoders_angles_and_torques(shared_data):
    data = pc.datasets.driven_double_pendulum()
    assert data.sizes["trajectory"] == 8 and "velocity" not in data
    raw = np.genfromtxt(
        shared_data / "driven_double_pendulum/154548.csv", delimiter=",", names=True
    )
    run = data.sel(trajectory="154548").isel(frame=slice(len(raw)))
    upper, lower = raw["pos_meas1"], raw["pos_meas1"] + raw["pos_meas2"]
    np.testing.assert_allclose(run["time"], raw["time"])
    np.testing.assert_allclose(run["position"][:, 0, 1], -0.2 * np.cos(upper), atol=1e-12)
    tip = 0.2 * np.sin(upper) + 0.3 * np.sin(lower)
    np.testing.assert_allclose(run["position"][:, 1, 0], tip, atol=1e-12)
    np.testing.assert_allclose(run["input"].T, [raw["tau_meas1"], raw["tau_meas2"]])

    run = pc.datasets.driven_double_pendulum(154548, torque="commanded", velocities=True)
    np.testing.assert_allclose(run["input"][0].T, [raw["tau_con1"], raw["tau_con2"]])
    rates = raw["vel_meas1"], raw["vel_meas1"] + raw["vel_meas2"]
    speed = 0.2 * np.cos(upper) * rates[0] + 0.3 * np.cos(lower) * rates[1]
    np.testing.assert_allclose(run["velocity"][0, :, 1, 0], speed, atol=1e-12)


def test_driven_runs_that_share_a_file_name_are_cached_apart(shared_data, host):
    for run in ("154220", "154548", "154220"):
        host.body = (shared_data / f"driven_double_pendulum/{run}.csv").read_bytes()
        pc.datasets.driven_double_pendulum(run)
    assert [path.split("/sys_id/")[1] for path in host.asked] == [
        f"20230629/20230629-{run}/trajectory.csv" for run in ("154220", "154548")
    ]


def test_the_sums_of_all_runs_are_the_published_ones(shared_data):
    lines = (shared_data / "filmed_double_pendulum/SHA256SUMS").read_text().splitlines()
    published = dict(line.split()[::-1] for line in lines)
    assert {f"{run}.csv": digest for run, digest in enumerate(datasets._FILM_SUMS)} == published


def test_a_download_is_made_once(shared_data, host):
    host.body = (shared_data / "posteriors/hudson_lynx_hare.json.zip").read_bytes()
    counts = json.loads((shared_data / "posteriors/lotka_volterra.json").read_text())["data"]
    for _ in range(2):
        np.testing.assert_array_equal(pc.datasets.lynx_hare(), [counts["y_init"], *counts["y"]])
    assert len(host.asked) == 1
    assert host.asked[0].startswith("/stan-dev/posteriordb/28f8d3d6")


def test_a_failed_or_altered_download_is_refused_and_not_kept(host, tmp_path):
    with pytest.raises(OSError, match=r"404.*PYRO_CHAOS_DATA"):
        pc.datasets.el_centro()
    host.body = b"something else"
    with pytest.raises(ValueError, match="SHA256"):
        pc.datasets.el_centro()
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_an_altered_copy_and_an_unknown_run_are_refused(host, tmp_path):
    (tmp_path / "filmed_double_pendulum").mkdir()
    (tmp_path / "filmed_double_pendulum/2.csv").write_text("1,2,3,4,5,6\n")
    with pytest.raises(ValueError, match="differs from the published file"):
        pc.datasets.filmed_double_pendulum(runs=[2])
    with pytest.raises(ValueError, match="0 to 20"):
        pc.datasets.filmed_double_pendulum(runs=[21])
    with pytest.raises(ValueError, match="143339"):
        pc.datasets.driven_double_pendulum(runs=[1])
    with pytest.raises(ValueError, match="commanded"):
        pc.datasets.driven_double_pendulum(torque="desired")
    assert not host.asked
