"""Other libraries' programs, each called as its own documentation does, with random weights.

A driver takes `transform`, which is `stateops.in_place` or does nothing, and returns a function
that runs the program once. It imports its library itself, so one can run without the others.
"""

from programs import games, generation, numerics, optimisers, replay, samplers
from programs.driver import Driver

# The rewrites were written with these in view.
STUDIED: dict[str, Driver] = {
    "numpyro": samplers.numpyro_nuts,
    "blackjax": samplers.blackjax_nuts,
    "mctx": games.mctx_search,
    "pgx": games.pgx_go,
    "optax": optimisers.optax_lbfgs,
    "optimistix": optimisers.optimistix_lbfgs,
    "transformers": generation.transformers_gpt2,
    "keras-hub": generation.keras_hub_gpt2,
    "qdax-filling": replay.qdax_filling,
    "qdax-full": replay.qdax_full,
}
# These were chosen from other fields, and no rewrite was written for them.
OTHERS: dict[str, Driver] = {
    "diffrax": numerics.diffrax_ode,
    "lineax": numerics.lineax_gmres,
    "ott": numerics.ott_sinkhorn,
    "dynamax": numerics.dynamax_smoother,
    "evosax": optimisers.evosax_cma,
    "jumanji": games.jumanji_snake,
    "xminigrid": games.xminigrid_rooms,
}
DRIVERS = STUDIED | OTHERS
