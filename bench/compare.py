#!/usr/bin/env python3
"""Times Telpher beside Open MPI, Open MPI on UCX and MPICH, on the same workloads in the same run.

    compare.py [--ours PATH/TO/telpher] [--rounds N] [--at-most RATIO] [PREFIX ...]

The ratio is ours over the fastest peer's, taken within a round; the median over rounds is printed.
A hypervisor moves virtual CPUs between cores, which changes every shared-memory figure up to tenfold,
so a round counts only if the cache-line round trip stayed the same from its start to its end.
A case of ours named `latency/1M+owned` is a variant: it is compared with the peers' `latency/1M`.
The whole table takes about ten minutes; while tuning, name one case. The peers come from conda-forge, by micromamba.
"""
import argparse
import os
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean, median

HERE = Path(__file__).resolve().parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "telpher-peers"
GROUPS = ["latency/", "stream/", "match/", "pack/", "typed/", "rma/", "sum/", "coll/", "crowded/"]
CROWD = 8
ENV = os.environ | {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "UCX_TLS": "self,sm",
    "FI_TCP_IFACE": "lo",
}

Times = dict[str, float]


def install() -> None:
    for mpi, extra in (("openmpi", ["ucx"]), ("mpich", [])):
        home = CACHE / mpi
        if not (home / "include/mpi.h").exists():
            subprocess.run(["micromamba", "create", "-qy", "-p", home, "-c", "conda-forge", mpi, *extra], check=True)
        link = [f"-I{home}/include", f"-L{home}/lib", f"-Wl,-rpath,{home}/lib", "-lmpi"]
        subprocess.run(["cc", "-O2", HERE / "mpi_bench.c", *link, "-o", home / "bench"], check=True)
    subprocess.run(["cc", "-O2", HERE / "floor.c", "-o", CACHE / "floor"], check=True)


def mpirun(crowded: bool, tcp: bool = False) -> dict[str, list[str]]:
    """What starts a program on each of Open MPI's transports."""
    start = [f"{CACHE}/openmpi/bin/mpirun", "-n", str(CROWD if crowded else 2)]
    start += ["--oversubscribe", "--bind-to", "none"] if crowded else ["--host", "localhost:2"]
    if tcp:
        return {"openmpi": start + "--mca pml ob1 --mca btl self,tcp --mca btl_tcp_if_include lo".split()}
    return {
        "openmpi": start + "--mca pml ob1 --mca btl self,sm --mca osc sm".split(),
        "ucx": start + "--mca pml ucx --mca osc ucx --mca pml_ucx_tls any --mca pml_ucx_devices any".split(),
    }


def contenders(prefix: str, ours: str | None) -> dict[str, list[str]]:
    crowded = prefix.startswith("crowded")
    ranks = str(CROWD if crowded else 2)
    commands = {peer: [*start, f"{CACHE}/openmpi/bench", prefix] for peer, start in mpirun(crowded).items()}
    if not crowded:  # MPICH only spins, so a crowded run takes it seconds
        hydra = f"{CACHE}/mpich/bin/mpiexec -launcher fork -iface lo -bind-to core -n 2".split()
        commands["mpich"] = hydra + [f"{CACHE}/mpich/bench", prefix]
    if ours:
        commands["ours"] = [ours, "bench", "-n", ranks, "--csv", prefix]
    return commands


def output(command: list[str]) -> str:
    done = subprocess.run(command, env=ENV, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=120)
    if done.returncode:
        sys.exit(f"{done.stderr}\n{Path(command[0]).name} failed with status {done.returncode}")
    return done.stdout


def run(command: list[str]) -> Times:
    rows = (line.split(",") for line in output(command).splitlines())
    return {row[0]: float(row[1]) for row in rows if len(row) == 3 and row[2] == "ns"}


def one_round(commands: dict[str, list[str]]) -> tuple[dict[str, Times], bool]:
    """Every contender's times, and whether the CPUs stayed where they were."""
    times = {"floor": run([f"{CACHE}/floor"])}
    trips = [times["floor"]["latency/8"]]
    for name, command in commands.items():
        times[name] = run(command)
        trips.append(run([f"{CACHE}/floor"])["latency/8"])
    return times, max(trips) < 1.6 * min(trips)


def measure(commands: dict[str, list[str]], wanted: int) -> tuple[list[dict[str, Times]], bool]:
    steady: list[dict[str, Times]] = []
    moved: list[dict[str, Times]] = []
    while len(steady) < wanted and len(steady) + len(moved) < 3 * wanted:
        times, is_steady = one_round(commands)
        (steady if is_steady else moved).append(times)
    return (steady, True) if 2 * len(steady) > wanted else (steady + moved, False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prefixes", nargs="*", default=GROUPS)
    parser.add_argument("--ours", help="the telpher binary, built with --release")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--at-most", type=float, help="fail if a ratio is above this (a missing case always fails)")
    args = parser.parse_args()
    if args.at_most and not args.ours:
        parser.error("--at-most needs --ours")
    install()

    columns = ["floor", "openmpi", "ucx", "mpich", "ours", "ratio"]
    print(f"{'ns per operation':32}" + "".join(f"{c:>11}" for c in columns))
    ratios: Times = {}
    for prefix in args.prefixes:
        rounds, steady = measure(contenders(prefix, args.ours), args.rounds)
        for case in dict.fromkeys([*rounds[0]["openmpi"], *rounds[0].get("ours", {})]):
            base = case.split("+")[0]
            cells = defaultdict(list)
            for times in rounds:
                row = {who: t.get(case if who == "ours" else base) for who, t in times.items()}
                peers = [t for who, t in row.items() if t and who not in ("ours", "floor")]
                if peers and (ours := row.get("ours")):
                    row["ratio"] = ours / min(peers)
                for who, t in row.items():
                    if t:
                        cells[who].append(t)
            shown = [f"{median(cells[c]):.{2 if c == 'ratio' else 0}f}" if cells[c] else "-" for c in columns]
            print(f"{case:32}" + "".join(f"{s:>11}" for s in shown) + ("" if steady else "  (CPUs moved)"), flush=True)
            if case == base and cells["openmpi"]:
                ratios[case] = median(cells["ratio"]) if cells["ratio"] else float("inf")
    if not ratios:
        sys.exit("no case has such a prefix")
    if args.ours:
        worst = max(ratios, key=lambda case: ratios[case])
        mean, middle = geometric_mean(ratios.values()), median(ratios.values())
        print(f"{len(ratios)} cases; geometric mean {mean:.2f}; median {middle:.2f}; worst {worst} at {ratios[worst]:.2f}")
        sys.exit(ratios[worst] > (args.at_most or sys.float_info.max))


if __name__ == "__main__":
    main()
