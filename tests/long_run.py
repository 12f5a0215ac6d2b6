"""A sharded run in stages, which Orbax checkpoints. Its arguments are the job, the folder and the stage to die in."""

import os
import signal
import sys

import jax
import numpy as np
import on_mesh
import orbax.checkpoint as ocp
from jax.flatten_util import ravel_pytree

import jaxopt_lab as jl

STAGES, STEPS = 4, 3


def main(job, folder, fatal):
    on_mesh.start()
    rows, *data = on_mesh.split((on_mesh.FEW, on_mesh.FEATURES, on_mesh.TARGETS), on_mesh.mesh_of("Auto"))
    key, start, squares = jax.random.key(0), np.zeros(6), on_mesh.squares
    jobs = {
        "em": lambda **options: jl.em.fit(jl.em.GaussianMixture(5), rows, restarts=1, tol=0, **options),
        "train": lambda **options: jl.train(squares, start, data, batch_size=400, epochs=9, key=key, **options),
        "minimize": lambda **options: jl.minimize(squares, start, jl.Adam(), args=(data,), tol=0, **options),
        "search": lambda **options: jl.minimize(squares, start, jl.CMAES(), args=(data,), key=key, **options),
    }
    run, fatal_stage, stages = jobs[job], int(fatal), []

    with ocp.CheckpointManager(folder, options=ocp.CheckpointManagerOptions(max_to_keep=2)) as manager:
        state, last = None, manager.latest_step()
        if last is not None:
            state = manager.restore(last, args=ocp.args.StandardRestore(run(max_steps=0).state))
        for stage in range(0 if last is None else last + 1, STAGES):
            result = run(state=state, max_steps=STEPS)
            if stage == fatal_stage:
                os.kill(os.getpid(), signal.SIGKILL)
            state = result.state
            manager.save(stage, args=ocp.args.StandardSave(state))
            stages.append(stage)

    print(*stages)
    for x in (result.x, run(max_steps=STAGES * STEPS).x):
        print(*ravel_pytree(x)[0].tolist())


if __name__ == "__main__":
    main(*sys.argv[1:])
