"""The route that only a router has."""

from fastapi import FastAPI

from chitu.cluster.router import Router


def add_routes(app: FastAPI, router: Router) -> None:
    @app.get("/workers")
    async def workers() -> list[dict[str, str | int | bool | None]]:
        """`running` counts the requests that the router has there. `pid` is the last one known."""
        return [
            {
                "address": worker.address,
                "role": worker.role,
                "pid": worker.welcome.pid if worker.welcome else None,
                "healthy": worker.healthy and not worker.draining,
                "running": len(worker.legs),
            }
            for worker in router.fleet.workers
        ]
