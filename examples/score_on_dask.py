"""Scores a data set with one program on a local Dask cluster, and compares with eager PyTorch.

It needs `distributed`. The cluster listens on localhost alone, and has no dashboard.
"""

import numpy as np
import torch
from distributed import Client, LocalCluster

import fuseline

ROWS, FEATURES, CLASSES = 100_003, 64, 5
PARTS, WORKERS = 8, 2


def score(program: fuseline.Program, rows: np.ndarray) -> np.ndarray:
    return program(rows)


def main() -> None:
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Linear(FEATURES, 256),
        torch.nn.GELU(),
        torch.nn.Linear(256, CLASSES),
        torch.nn.Softmax(1),
    ).eval()
    data = np.random.default_rng(0).standard_normal((ROWS, FEATURES), dtype=np.float32)

    # The workers are the parallelism, so each call keeps to one thread. A capture travels with its
    # program, and this one serves any number of rows.
    any_rows = ({0: torch.export.Dim("rows")},)
    program = fuseline.compile(model, (data[:16],), dynamic_shapes=any_rows, threads=1)

    cluster = LocalCluster(
        n_workers=WORKERS,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    )
    with cluster, Client(cluster) as client:
        # Each worker gets the program once, not with each task.
        [shared] = client.scatter([program], broadcast=True, hash=False)
        parts = client.scatter(np.array_split(data, PARTS))
        scores = np.concatenate(client.gather([client.submit(score, shared, x) for x in parts]))

    with torch.no_grad():
        difference = np.abs(scores - model(torch.from_numpy(data)).numpy()).max()
    print(f"scored {len(scores)} rows on {WORKERS} workers")
    print(f"rows in each class: {np.bincount(scores.argmax(1), minlength=CLASSES).tolist()}")
    print(f"largest difference from eager: {difference:.1e}")


if __name__ == "__main__":
    main()
