#!/usr/bin/env python3
"""Times the whole programs of apps/ beside their twins in C on MPI, in the same run.

    compare_apps.py --ours PATH/TO/telpher [--tcp] [--traced] [--rounds N] [PROGRAM[:PREFIX] ...]

Each program is built as a user would build it, in cargo's default release profile, and runs on two ranks in three ways:

    default   the runtime of #[tokio::main], started by telpher::launch
    bound     the same with each rank held to one core, as srun and mpirun start it
    single    the current-thread runtime, bound

The peers are Open MPI with its own shared memory and on UCX or, with --tcp, Open MPI over TCP. A ratio is ours over the
faster peer's within a round, and the median over rounds is printed. A case with a `+` that the twin lacks is compared
with its case without it. The checksums must agree.

With --traced, each way runs with TELPHER_TRACE set, and its ratio is over the same way without it.
"""
import argparse
import os
import subprocess
import sys
from collections import defaultdict
from statistics import geometric_mean, median

import compare
from compare import CACHE, HERE, Times

SOURCES = HERE / "apps"
PROGRAMS = sorted(source.stem for source in SOURCES.glob("*.c"))
TARGET = HERE.parent / os.environ.get("CARGO_TARGET_DIR", "target") / "apps"
WAYS = ["default", "bound", "single"]

Commands = dict[str, list[str]]


def build() -> None:
    compare.install()
    profile = ["--config", "profile.release.lto=false", "--config", "profile.release.codegen-units=16"]
    cargo = ["cargo", "build", "--quiet", "--locked", "--release", "-p", "telpher-apps", "--target-dir", str(TARGET)]
    subprocess.run(cargo + profile, cwd=HERE, check=True)
    home = CACHE / "openmpi"
    # Rust does not fuse multiplications and additions, and the checksums must agree. Where its inner loop happens to
    # cross a cache line, cg.c takes 1.5 times as long, which would flatter Telpher.
    flags = ["-O3", "-ffp-contract=off", "-falign-loops=64"]
    flags += [f"-I{home}/include", f"-L{home}/lib", f"-Wl,-rpath,{home}/lib", "-lmpi"]
    for program in PROGRAMS:
        subprocess.run(["cc", SOURCES / f"{program}.c", *flags, "-o", TARGET / program], check=True)


def twins(program: str, prefix: str, tcp: bool) -> Commands:
    mpirun = compare.mpirun(crowded=False, tcp=tcp)
    return {peer: [*command, str(TARGET / program), prefix] for peer, command in mpirun.items()}


def ways(program: str, prefix: str, telpher: str, tcp: bool) -> Commands:
    env, direct = ["env", f"TELPHER_TRANSPORT={'tcp' if tcp else 'auto'}"], [f"{TARGET}/release/{program}", prefix]
    bound = [telpher, "run", "-n", "2", "--bind", "--", *direct]
    return {"default": env + direct, "bound": env + bound, "single": [*env, "RUNTIME=current-thread", *bound]}


def run(command: list[str], checksums: dict[str, str]) -> Times:
    """The time of each case. It exits if a checksum differs from an earlier one of that case."""
    times = {}
    for line in compare.output(command).splitlines():
        match line.replace(",", " ").split():
            case ["checksum", case, value] if checksums.setdefault(case.split("+")[0], value) != value:
                sys.exit(f"{case}: the checksums differ")
            case [case, time, "ns"]:
                times[case] = float(time)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("programs", nargs="*", default=PROGRAMS)
    parser.add_argument("--ours", required=True, type=os.path.abspath, help="the telpher binary, for `run --bind`")
    parser.add_argument("--tcp", action="store_true")
    parser.add_argument("--traced", action="store_true")
    parser.add_argument("--rounds", type=int, default=21)
    args = parser.parse_args()
    chosen = [choice.partition(":")[::2] for choice in args.programs]
    if not {program for program, _ in chosen} <= set(PROGRAMS):
        parser.error(f"the programs are {', '.join(PROGRAMS)}")
    build()

    print(f"{'ns per step, and ratios':24}" + "".join(f"{column:>11}" for column in ["peer", *WAYS]))
    ratios: dict[str, list[float]] = defaultdict(list)
    for program, prefix in chosen:
        checksums: dict[str, str] = {}
        ours = ways(program, prefix, args.ours, args.tcp)
        if args.traced:
            peers = {f"untraced {way}": command for way, command in ours.items()}
            ours = {way: ["env", f"TELPHER_TRACE={TARGET}/trace.json", *command] for way, command in ours.items()}
            rivals = {way: [f"untraced {way}"] for way in WAYS}
        else:
            peers = twins(program, prefix, args.tcp)
            rivals = {way: list(peers) for way in WAYS}
        rounds = [{who: run(command, checksums) for who, command in (peers | ours).items()} for _ in range(args.rounds)]
        for case in rounds[0]["default"]:
            twin = case if case in rounds[0][next(iter(peers))] else case.split("+")[0]
            fastest = {way: [min(times[peer][twin] for peer in rivals[way]) for times in rounds] for way in WAYS}
            for way in WAYS:
                ratios[way].append(median(times[way][case] / peer for times, peer in zip(rounds, fastest[way])))
            shown = "".join(f"{ratios[way][-1]:11.2f}" for way in WAYS)
            print(f"{case:24}{median(fastest['default']):11.0f}{shown}", flush=True)
    if not ratios:
        sys.exit("no case has such a prefix")
    print("mean and worst: " + ", ".join(f"{way} {geometric_mean(ratios[way]):.2f} and {max(ratios[way]):.2f}" for way in WAYS))


if __name__ == "__main__":
    main()
