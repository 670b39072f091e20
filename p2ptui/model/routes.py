"""The routes that bytes can take. Each is described here once, and all other code asks the description."""

from functools import cache
from typing import Literal, TypeAlias, get_args

from p2ptui.model.base import Record

Route: TypeAlias = Literal[
    "copy-push",
    "copy-pull",
    "kernel-write",
    "kernel-read",
    "ipc-write",
    "ipc-read",
    "vmm-write",
    "handoff",
    "atomics",
    "staged",
    "local",
]
Method: TypeAlias = Literal["copy-engine", "kernel", "staging", "handoff", "atomics"]
Sharing: TypeAlias = Literal["legacy", "virtual"]  # the kind of handle by which another process's memory is mapped
Extra: TypeAlias = Literal["copy-latency", "load-latency", "rates-by-size"]

PLAIN_COPY: Route = "copy-push"  # what a program's ordinary copy does, so it stands for a path's speed
HOST_CONTROL: Route = "staged"  # tells a bad direct path from a bad link
GPU_CONTROL: Route = "local"  # tells a bad link from a bad GPU


class RouteSpec(Record, frozen=True):
    method: Method  # how the worker queues it
    starter: Literal["source", "destination"]  # whose stream runs it and times it
    access: Literal["none", "starter", "both"]  # who must be able to address the other's memory
    direct: bool  # from one memory straight to the other; the rest are controls
    required: bool  # for "verified". Requiring a new route would demote every saved verified pair
    host_trip: tuple[Route, Route] | None = None  # out and back, if it is also tested on host links
    extras: tuple[Extra, ...] = ()  # measured after the bandwidth
    sharing: Sharing | None = None  # the end that does not start it belongs to a second process


@cache
def describe(route: Route) -> RouteSpec:
    """How a route works. There is no default case, so that mypy rejects a route that has no description."""
    match route:
        # A kernel needs only its own direction of access. For the copy engine, NVIDIA's programs enable both.
        case "copy-push":
            return RouteSpec(
                "copy-engine",
                starter="source",
                access="both",
                direct=True,
                required=True,
                host_trip=("copy-push", "copy-pull"),
                extras=("copy-latency", "rates-by-size"),
            )
        case "copy-pull":
            return RouteSpec(
                "copy-engine",
                starter="destination",
                access="both",
                direct=True,
                required=True,
                host_trip=("copy-push", "copy-pull"),
            )
        case "kernel-write":
            return RouteSpec(
                "kernel",
                starter="source",
                access="starter",
                direct=True,
                required=True,
                host_trip=("kernel-write", "kernel-read"),
            )
        case "kernel-read":
            return RouteSpec(
                "kernel",
                starter="destination",
                access="starter",
                direct=True,
                required=True,
                host_trip=("kernel-write", "kernel-read"),
                extras=("load-latency",),
            )
        # A mapping brings its own access.
        case "ipc-write":
            return RouteSpec("kernel", "source", "none", direct=True, required=False, sharing="legacy")
        case "ipc-read":
            return RouteSpec("kernel", "destination", "none", direct=True, required=False, sharing="legacy")
        case "vmm-write":
            return RouteSpec("kernel", "source", "none", direct=True, required=False, sharing="virtual")
        case "handoff":
            trip = route, route
            return RouteSpec("handoff", "source", "none", direct=True, required=False, host_trip=trip, sharing="legacy")
        case "atomics":
            return RouteSpec("atomics", "source", "starter", direct=True, required=False)
        case "staged":
            return RouteSpec(
                "staging", starter="destination", access="none", direct=False, required=False, extras=("copy-latency",)
            )
        case "local":
            return RouteSpec("copy-engine", starter="source", access="none", direct=False, required=False)


ROUTES: tuple[Route, ...] = get_args(Route)
DIRECT_ROUTES = tuple(route for route in ROUTES if describe(route).direct)
REQUIRED_ROUTES = tuple(route for route in ROUTES if describe(route).required)
# The ways in which NCCL and inference servers reach a peer. Each also runs within one GPU, as its own control.
PROGRAM_ROUTES = tuple(route for route in DIRECT_ROUTES if route not in REQUIRED_ROUTES)
HOST_PROGRAM_ROUTES = tuple(route for route in PROGRAM_ROUTES if describe(route).host_trip)  # a host link has these
COPY_ROUTES = tuple(route for route in DIRECT_ROUTES if describe(route).method == "copy-engine")
