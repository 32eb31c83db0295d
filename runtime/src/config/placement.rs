//! This process's rank and job, from the variables of whatever started it.
//!
//! Launchers nest, and an inner launcher leaves the variables of the outer one set. So launchers are tried starting
//! with the one that is usually innermost: `srun torchrun`, and `mpiexec` in a batch script, are common, and the
//! reverse is not.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr};
use std::ops::RangeInclusive;
use std::os::fd::RawFd;

use super::variables::{Environment, JOB, LAUNCHER, MEETING, RANK, SIZE};
use crate::{Error, Result};

/// The bootstrap server keeps a few words for each rank, so a mistyped size must be refused.
const MAX_RANKS: u32 = 1 << 20;

const PMIX_RANK: &str = "PMIX_RANK";

/// Variables in which other launchers give a rank, without a size that Telpher can read.
const RANKS_WITHOUT_SIZE: [&str; 10] = [
    PMIX_RANK,
    "PMI_RANK",
    "OMPI_COMM_WORLD_RANK",
    "MV2_COMM_WORLD_RANK",
    "MPIRUN_RANK",
    "ALPS_APP_PE",
    "PALS_RANKID",
    "FLUX_TASK_RANK",
    "JSM_NAMESPACE_RANK",
    "MP_CHILD",
];

const PMI_ON_A_PORT: &str = "the launcher offers PMI, but has not set PMI_FD, PMI_RANK and PMI_SIZE (start \
                             `mpiexec` without `-pmi-port`)";

/// Slurm numbers its own steps, such as the shell of `salloc`, from here up.
const SLURMS_OWN_STEPS: u32 = 0xffff_fff0;

/// This process's rank, and how it finds the other ranks.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Placement {
    pub rank: u32,
    /// Under PMIx the server has the last word, and this is only a lower bound.
    pub ranks: u32,
    /// `None` in a job of one rank.
    pub discovery: Option<Discovery>,
    /// Distinguishes the job from others that are given the same address. It may be empty.
    pub job: String,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Discovery {
    /// Telpher's launcher runs the bootstrap server, on the abstract socket of this name.
    Launcher(String),
    /// Rank 0 runs the server, and publishes its address through the PMI server on this descriptor.
    Pmi(RawFd),
    /// The same through the launcher's PMIx server.
    Pmix,
    /// Rank 0 runs the server at this address.
    Address {
        address: HostAndPort,
        /// Whether the launcher says that all ranks are on this machine.
        is_one_machine: bool,
        /// Whether the port is taken, by torchrun's own store.
        is_taken: bool,
    },
}

/// A meeting address as it was given.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct HostAndPort {
    /// A name, or an IP address without brackets.
    pub host: String,
    pub port: u16,
}

/// The variables in which one kind of launcher gives a rank and a size.
#[derive(Clone, Copy)]
struct Names {
    rank: &'static str,
    size: &'static str,
    /// The number of ranks on this machine.
    local_size: Option<&'static str>,
    /// The variables that name the job, if they are set.
    job: &'static [&'static str],
}

const TELPHER: Names = Names { rank: RANK, size: SIZE, local_size: None, job: &[] };
const POD: Names =
    Names { rank: "RANK", size: "WORLD_SIZE", local_size: Some("LOCAL_WORLD_SIZE"), job: &[] };
const TORCHRUN: Names = Names { job: &["TORCHELASTIC_RUN_ID", "MASTER_PORT"], ..POD };
const OPEN_MPI: Names = Names {
    rank: "OMPI_COMM_WORLD_RANK",
    size: "OMPI_COMM_WORLD_SIZE",
    local_size: Some("OMPI_COMM_WORLD_LOCAL_SIZE"),
    job: &["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"],
};
const PMI: Names = Names {
    rank: "PMI_RANK",
    size: "PMI_SIZE",
    local_size: None,
    job: &["PMI_JOBID", "PMI_KVSNAME", "PALS_APID", "FLUX_JOB_ID"],
};
const SLURM: Names = Names {
    rank: "SLURM_PROCID",
    size: "SLURM_NTASKS",
    local_size: None,
    job: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
};
const SLURM_STEP: Names = Names { size: "SLURM_STEP_NUM_TASKS", ..SLURM };

/// A launcher that gives only a rank, which the user must complete with `TELPHER_SIZE`.
fn rank_only(rank: &'static str) -> Names {
    Names { rank, job: &["PMIX_NAMESPACE", "ALPS_APP_ID", "PALS_APID", "FLUX_JOB_ID"], ..TELPHER }
}

impl Placement {
    /// `None` for a process that no launcher has started.
    pub fn read(env: &Environment) -> Result<Option<Self>> {
        let launchers = launchers(env);
        let Some(&names) = launchers.first() else {
            return incomplete_placement(env).map(Error::startup).map_or(Ok(None), Err);
        };
        if names.size == SIZE && names.rank != RANK && !env.has(SIZE) {
            if offers_pmix(env, names) {
                let rank = number(env, PMIX_RANK, 0..=MAX_RANKS - 1)?;
                let (discovery, job) = (Some(Discovery::Pmix), String::new());
                return Ok(Some(Self { rank, ranks: rank + 1, discovery, job }));
            }
            return Err(Error::startup(format!(
                "{} shows that a launcher has started this process, but not how many others (set {SIZE} \
                 and {MEETING}, or use `mpirun`, `mpiexec` or `srun`; to run alone, set {SIZE}=1)",
                names.rank
            )));
        }
        let ranks = number(env, names.size, 1..=MAX_RANKS)?;
        let job = job_name(env, &launchers, ranks);
        let rank = match env.get(names.rank) {
            None if ranks == 1 => 0,
            _ => number(env, names.rank, 0..=ranks - 1)?,
        };
        let discovery = if let Some(socket) = env.get(LAUNCHER) {
            Discovery::Launcher(socket.into())
        } else if ranks == 1 {
            // An `mpiexec` that offers PMI on a port sets no size, so this size is an outer launcher's.
            if names.size != SIZE && env.has("PMI_PORT") && env.has("PMI_ID") {
                return Err(Error::startup(PMI_ON_A_PORT));
            }
            return Ok(Some(Self { rank, ranks, discovery: None, job }));
        } else if names.rank == PMI.rank && env.has("PMI_FD") {
            Discovery::Pmi(number(env, "PMI_FD", 0..=RawFd::MAX as u32)? as RawFd)
        } else if offers_pmix(env, names) && !env.has(MEETING) && !env.has("MASTER_ADDR") {
            Discovery::Pmix
        } else {
            let address = HostAndPort::read(env)?;
            let address = address.ok_or_else(|| no_meeting_address(names, rank, ranks))?;
            let is_one_machine = is_one_machine(env, names);
            let is_taken =
                !env.has(MEETING) && env.get("TORCHELASTIC_USE_AGENT_STORE") == Some("True");
            Discovery::Address { address, is_one_machine, is_taken }
        };
        Ok(Some(Self { rank, ranks, discovery: Some(discovery), job }))
    }
}

/// The launchers whose variables are set, the innermost first. The first decides.
fn launchers(env: &Environment) -> Vec<Names> {
    let has = |name| env.has(name);
    let gives = |names: Names| has(names.rank) && has(names.size);
    let has_pmi = gives(PMI) && !is_pmi_left_over(env);
    let is_slurms = |namespace: &str| namespace.starts_with("slurm.");
    let is_rank_in_step = |name| has("SLURM_STEP_ID") && env.get(name) == env.get(SLURM.rank);
    let lone_rank = RANKS_WITHOUT_SIZE.into_iter().find(|&name| match name {
        PMIX_RANK if env.get("PMIX_NAMESPACE").is_some_and(is_slurms) => false,
        PMIX_RANK | "OMPI_COMM_WORLD_RANK" if gives(OPEN_MPI) => false,
        "PMI_RANK" if gives(PMI) => false,
        // On a Cray, `srun` sets these too.
        "ALPS_APP_PE" | "PALS_RANKID" if is_rank_in_step(name) => false,
        name => has(name),
    });
    let completes_lone_rank = lone_rank.is_some() && env.get(SIZE) != Some("1");
    let is_alone_in_pod = env.get(POD.size) == Some("1");
    let candidates = [
        (TELPHER, has(LAUNCHER) || has(RANK) || has(SIZE) && !completes_lone_rank),
        (TORCHRUN, gives(TORCHRUN) && has("TORCHELASTIC_RUN_ID")),
        (OPEN_MPI, gives(OPEN_MPI)),
        (PMI, has_pmi && has("PMI_FD")),
        // A pod has these variables, and any launcher that runs in the pod inherits them.
        (POD, gives(POD) && !is_alone_in_pod),
        (PMI, has_pmi),
        (rank_only(lone_rank.unwrap_or(RANK)), lone_rank.is_some()),
        (SLURM_STEP, gives(SLURM_STEP) && is_slurm_task(env)),
        (SLURM, gives(SLURM) && is_slurm_task(env)),
        (POD, gives(POD)),
    ];
    candidates.into_iter().filter_map(|(names, applies)| applies.then_some(names)).collect()
}

/// Whether the launcher that has set `names` runs a PMIx server for these very processes.
fn offers_pmix(env: &Environment, names: Names) -> bool {
    let step = env.get("SLURM_JOB_ID").zip(env.get("SLURM_STEP_ID"));
    let of_step = step.map(|(job, step)| format!("slurm.pmix.{job}.{step}"));
    let is_its_own = match names.rank {
        "SLURM_PROCID" => env.get("PMIX_NAMESPACE") == of_step.as_deref(),
        rank => rank == PMIX_RANK || rank == OPEN_MPI.rank,
    };
    let has_server =
        ["", "2", "21", "3", "4"].iter().any(|it| env.has(&format!("PMIX_SERVER_URI{it}")));
    is_its_own && has_server && env.has(PMIX_RANK) && env.get(PMIX_RANK) == env.get(names.rank)
}

/// The user's name for the job, or else that of the innermost launcher that has one. An outer launcher counts only if
/// it has started the same number of processes, as when a wrapper passes its rank and size on.
fn job_name(env: &Environment, launchers: &[Names], ranks: u32) -> String {
    let has_as_many = |names: &&Names| {
        names.size != SIZE && env.get(names.size).is_some_and(|n| n.parse() == Ok(ranks))
    };
    let mut ours = launchers[..1].iter().chain(launchers[1..].iter().filter(has_as_many));
    let named = ours.find(|names| !names.job.is_empty()).map_or(&[][..], |names| names.job);
    let variables = if env.has(JOB) { &[JOB] } else { named }.iter();
    let assignment = |name: &&str| Some(format!("{name}={:?}", env.get(name)?));
    variables.filter_map(assignment).collect::<Vec<_>>().join(" ")
}

/// Whether the PMI variables were left by Slurm, and either belong to another step or describe a single process. A
/// shell in an allocation has such variables, and `srun` passes them on unless it sets its own.
fn is_pmi_left_over(env: &Environment) -> bool {
    let (job, step) = (env.get("SLURM_JOB_ID"), env.get("SLURM_STEP_ID"));
    let tasks = env.get(SLURM_STEP.size).filter(|&tasks| tasks != "1");
    let is_of_another_step = tasks.is_some()
        && env.get("PMI_JOBID").zip(job.zip(step)).is_some_and(|(id, (job, step))| {
            id.strip_prefix(job).and_then(|id| id.strip_prefix('.')).is_some_and(|id| id != step)
        });
    let is_mpiexecs = env.has("MPI_LOCALNRANKS") || env.has("FLUX_TASK_RANK");
    let is_under_slurm = job.is_some() || env.has(SLURM.rank);
    is_under_slurm && !is_mpiexecs && (env.get(PMI.size) == Some("1") || is_of_another_step)
}

/// Whether `srun` has started this process as a task. A batch script and an interactive shell have
/// the variables of task 0 too, but each is one process.
fn is_slurm_task(env: &Environment) -> bool {
    let step = env.get("SLURM_STEP_ID").or(env.get("SLURM_STEPID"));
    let tasks = env.get(SLURM_STEP.size);
    let is_shell = step.is_some_and(|step| step.parse().is_ok_and(|n: u32| n >= SLURMS_OWN_STEPS))
        || (env.has("SLURM_PTY_PORT") && tasks == Some("1"));
    let is_script = step.is_none() && tasks.is_none() && env.has("SLURM_JOB_ID");
    env.get(SLURM.rank) != Some("0") || !(is_shell || is_script)
}

fn is_one_machine(env: &Environment, names: Names) -> bool {
    match names.local_size {
        Some(local_size) => env.get(local_size) == env.get(names.size),
        None => names.rank == SLURM.rank && env.get("SLURM_STEP_NUM_NODES") == Some("1"),
    }
}

/// The error for a process that seems to be one of several, but has not been told its rank or the size.
fn incomplete_placement(env: &Environment) -> Option<String> {
    let offers_pmi = env.has("PMI_PORT") || env.has("PMI_FD");
    if offers_pmi && !is_pmi_left_over(env) {
        return Some(PMI_ON_A_PORT.into());
    }
    // A batch script sets these for the tasks that it starts, and may run other programs too.
    if env.has("SLURM_JOB_ID") {
        return None;
    }
    let has_address = env.has("MASTER_ADDR");
    let (given, missing) = match (env.get(POD.rank), env.get(POD.size)) {
        _ if env.has(MEETING) => (MEETING.into(), format!("{RANK} and {SIZE}")),
        (Some(_), None) if has_address => ("RANK".to_owned(), POD.size.into()),
        (None, Some(size)) if has_address && size != "1" => (POD.size.into(), "RANK".into()),
        _ => return None,
    };
    Some(format!(
        "{given} is set, but this process has no place in a job: set {missing} too, or unset it"
    ))
}

fn no_meeting_address(names: Names, rank: u32, ranks: u32) -> Error {
    let remedy = match names.rank {
        RANK => "start it with `telpher run`, or set TELPHER_MEETING to a host:port of rank 0",
        "RANK" => "set MASTER_ADDR and MASTER_PORT to a host and port of rank 0",
        "SLURM_PROCID" => {
            "start it with `srun --mpi=pmi2` or `--mpi=pmix`, or set TELPHER_MEETING to a host:port of rank 0"
        }
        _ => "set TELPHER_MEETING to a host:port of rank 0",
    };
    Error::startup(format!(
        "{} and {} make this process rank {rank} of {ranks}, but there is no launcher or address \
         at which to meet the others ({remedy})",
        names.rank, names.size
    ))
}

fn number(env: &Environment, name: &'static str, range: RangeInclusive<u32>) -> Result<u32> {
    let allowed = format!("a number from {} to {}", range.start(), range.end());
    let Some(text) = env.get(name) else {
        return Err(Error::startup(format!(
            "other variables make this process one of a job, but {name} is not set (set it to {allowed}, or \
             unset the rank, size and address)"
        )));
    };
    let number = text.parse().ok().filter(|number| range.contains(number));
    number.ok_or_else(|| Error::setting(name, text, &allowed))
}

impl HostAndPort {
    fn read(env: &Environment) -> Result<Option<Self>> {
        if let Some(text) = env.get(MEETING) {
            let allowed = "a host and a port, such as node1:7000 or [fd00::1]:7000";
            return Self::parse(text)
                .map(Some)
                .ok_or_else(|| Error::setting(MEETING, text, allowed));
        }
        let Some(host) = env.get("MASTER_ADDR") else { return Ok(None) };
        let port = number(env, "MASTER_PORT", 1..=u16::MAX.into())? as u16;
        let allowed = "a host's name or IP address, without a port";
        Self::new(host, port).map(Some).ok_or_else(|| Error::setting("MASTER_ADDR", host, allowed))
    }

    fn parse(text: &str) -> Option<Self> {
        let (host, port) = text.rsplit_once(':')?;
        let is_ambiguous = host.contains(':') && !host.starts_with('[');
        Self::new(host, port.parse().ok().filter(|&port| port != 0 && !is_ambiguous)?)
    }

    fn new(host: &str, port: u16) -> Option<Self> {
        let host = host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host);
        let is_name = host.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
        let is_valid = !host.is_empty() && (is_name || host.parse::<IpAddr>().is_ok());
        is_valid.then(|| Self { host: host.into(), port })
    }

    /// The host's address, if it takes no resolver to tell.
    pub fn ip(&self) -> Option<IpAddr> {
        let is_localhost = self.host.eq_ignore_ascii_case("localhost");
        if is_localhost { Some(Ipv4Addr::LOCALHOST.into()) } else { self.host.parse().ok() }
    }
}

impl fmt::Display for HostAndPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BATCH: &str = "SLURM_JOB_ID=7 SLURM_NTASKS=8 SLURM_PROCID=0";
    const STEP: &str = "SLURM_JOB_ID=7 SLURM_NTASKS=8 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=6";
    const MASTER: &str = "MASTER_ADDR=head MASTER_PORT=29500";

    /// What the assignments come to, in a few words.
    fn read(assignments: &str) -> String {
        let variables = assignments.split(' ').filter_map(|variable| variable.split_once('='));
        match Placement::read(&variables.collect()) {
            Ok(None) => "not launched".into(),
            Ok(Some(Placement { rank, ranks, discovery, .. })) => match discovery {
                Some(Discovery::Address { address, is_one_machine, is_taken }) => {
                    let remark = if is_one_machine { ", one machine" } else { "" };
                    let beside = if is_taken { "beside " } else { "" };
                    format!("{rank}/{ranks} {beside}{address}{remark}")
                }
                Some(discovery) => format!("{rank}/{ranks} {discovery:?}"),
                None => format!("{rank}/{ranks} alone"),
            },
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn innermost_launcher_gives_the_placement() {
        let mut assignments = format!("{MASTER} {STEP}");
        for (inner, expected) in [
            ("SLURM_PROCID=5", "5/6 head:29500"),
            ("RANK=1 WORLD_SIZE=2", "1/2 head:29500"),
            ("PMI_FD=9 PMI_RANK=2 PMI_SIZE=3", "2/3 Pmi(9)"),
            ("OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4", "3/4 head:29500"),
            ("TORCHELASTIC_RUN_ID=none", "1/2 head:29500"),
            ("TELPHER_MEETING=[::1]:7", "1/2 [::1]:7"),
            ("TELPHER_RANK=4 TELPHER_SIZE=5", "4/5 [::1]:7"),
            ("TELPHER_LAUNCHER=socket", "4/5 Launcher(\"socket\")"),
        ] {
            assignments = format!("{assignments} {inner}");
            assert_eq!(read(&assignments), expected, "{inner}");
        }
    }

    #[test]
    fn pmix_is_used_if_its_server_is_the_innermost_launchers_and_no_address_is_given() {
        let server = "PMIX_RANK=1 PMIX_SERVER_URI4=x PMIX_NAMESPACE";
        let mpirun = format!("{server}=x OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=4");
        for (assignments, expected) in [
            (mpirun.clone(), "1/4 Pmix"),
            (format!("{server}=prterun-a-1@1"), "1/2 Pmix"),
            (format!("{STEP} SLURM_PROCID=1 {server}=slurm.pmix.7.0"), "1/6 Pmix"),
            (format!("{STEP} SLURM_PROCID=1 {server}=slurm.pmix.7.3"), "`--mpi=pmix`"),
            (format!("{mpirun} TELPHER_MEETING=a:7"), "1/4 a:7"),
            (format!("{mpirun} TELPHER_RANK=1 TELPHER_SIZE=2"), "set TELPHER_MEETING"),
        ] {
            assert!(read(&assignments).contains(expected), "{assignments}: {}", read(&assignments));
        }
    }

    #[test]
    fn process_that_only_has_a_jobs_variables_around_it_is_not_launched() {
        for assignments in [
            "",
            "RANK=3",
            "RANK=captain",
            "WORLD_SIZE=4",
            MASTER,
            BATCH,
            "SLURM_JOB_ID=7 SLURM_NTASKS=8",
            &format!("{BATCH} {MASTER} WORLD_SIZE=8 TELPHER_MEETING=head:7"),
            &format!("{BATCH} SLURM_STEP_ID=4294967290 SLURM_STEP_NUM_TASKS=8"),
            &format!("{BATCH} SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=1 SLURM_PTY_PORT=7"),
        ] {
            assert_eq!(read(assignments), "not launched", "{assignments}");
        }
    }

    #[test]
    fn only_rank_of_a_job_meets_nobody() {
        for assignments in [
            "TELPHER_SIZE=1",
            "RANK=0 WORLD_SIZE=1",
            "TELPHER_SIZE=1 PMIX_RANK=2",
            &format!(
                "{BATCH} SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=1 PALS_RANKID=0 PMI_RANK=0 PMI_SIZE=1"
            ),
            &format!("{BATCH} FLUX_TASK_RANK=0 PMI_FD=9 PMI_RANK=0 PMI_SIZE=1"),
            "PMI_FD=9 PMI_RANK=0 PMI_SIZE=1",
            &format!("{BATCH} SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=1"),
        ] {
            assert_eq!(read(assignments), "0/1 alone", "{assignments}");
        }
    }

    #[test]
    fn one_of_several_is_told_what_it_lacks() {
        for (assignments, expected) in [
            ("TELPHER_RANK=0 TELPHER_SIZE=2", "set TELPHER_MEETING"),
            ("RANK=0 WORLD_SIZE=2", "set MASTER_ADDR and MASTER_PORT"),
            ("OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=2", "set TELPHER_MEETING"),
            ("PMI_RANK=0 PMI_SIZE=2", "set TELPHER_MEETING"),
            (&format!("{STEP} SLURM_PROCID=0"), "`srun --mpi=pmi2`"),
            (&format!("{BATCH} SLURM_PROCID=1"), "rank 1 of 8"),
            ("PMI_PORT=head:7 PMI_ID=0", "without `-pmi-port`"),
            ("PMI_PORT=head:7 PMI_ID=0 RANK=0 WORLD_SIZE=1", "without `-pmi-port`"),
            ("TELPHER_MEETING=head:7", "set TELPHER_RANK and TELPHER_SIZE too"),
            (&format!("{MASTER} RANK=0"), "set WORLD_SIZE too"),
            (&format!("{MASTER} WORLD_SIZE=2"), "set RANK too"),
            ("TELPHER_RANK=0", "TELPHER_SIZE is not set"),
            ("TELPHER_SIZE=4", "TELPHER_RANK is not set"),
            ("TELPHER_RANK=1 TELPHER_SIZE=1", "TELPHER_RANK cannot be `1`"),
            ("TELPHER_RANK=0 TELPHER_SIZE=0", "TELPHER_SIZE cannot be `0`"),
            ("RANK=0 WORLD_SIZE=4000000000", "WORLD_SIZE cannot be `4000000000`"),
            ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=head", "MASTER_PORT is not set"),
            ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=head:7 MASTER_PORT=7", "MASTER_ADDR cannot be"),
        ] {
            assert!(read(assignments).contains(expected), "{assignments}: {}", read(assignments));
        }
    }

    #[test]
    fn port_of_torchruns_store_is_left_to_it() {
        let torchrun = "RANK=0 WORLD_SIZE=2 MASTER_ADDR=::1 TORCHELASTIC_USE_AGENT_STORE";
        assert_eq!(read(&format!("{torchrun}=False MASTER_PORT=29500")), "0/2 [::1]:29500");
        assert_eq!(read(&format!("{torchrun}=True MASTER_PORT=29500")), "0/2 beside [::1]:29500");
    }

    #[test]
    fn variables_that_an_outer_launcher_has_left_do_not_hide_an_inner_one() {
        let pmi = "PMI_FD=9 PMI_RANK=1 PMI_SIZE=2 PMI_JOBID";
        for (left, expected) in [
            ("RANK=0 WORLD_SIZE=1", "5/6 head:29500"),
            ("PMI_FD=9 PMI_RANK=0 PMI_SIZE=1", "5/6 head:29500"),
            (&format!("{pmi}=7.3"), "5/6 head:29500"),
            (&format!("{pmi}=7.0"), "1/2 Pmi(9)"),
            (&format!("{pmi}=7.3 MPI_LOCALNRANKS=2"), "1/2 Pmi(9)"),
            ("PMIX_RANK=5 PMIX_NAMESPACE=slurm.pmix.7.0", "5/6 head:29500"),
            ("PMIX_RANK=2 PMIX_NAMESPACE=prterun-a-1@1 TELPHER_SIZE=3", "2/3 head:29500"),
        ] {
            assert_eq!(read(&format!("{MASTER} {STEP} SLURM_PROCID=5 {left}")), expected, "{left}");
        }
    }

    #[test]
    fn ranks_that_are_numbered_by_hand_may_come_from_several_launchers() {
        let job = |outer: &str| {
            let all = format!(
                "TELPHER_RANK=0 TELPHER_SIZE=4 TELPHER_MEETING=a:7 PMIX_NAMESPACE=x {outer}"
            );
            let variables = all.split(' ').filter_map(|variable| variable.split_once('='));
            Placement::read(&variables.collect()).unwrap().unwrap().job
        };
        let mpirun = "PMIX_RANK=0 OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE";
        assert_eq!([job("PMIX_RANK=0"), job(&format!("{mpirun}=2"))], ["", ""]);
        assert_eq!(job(&format!("{mpirun}=4")), r#"PMIX_NAMESPACE="x""#);
        assert_eq!(job(&format!("{mpirun}=4 TELPHER_JOB=mine")), r#"TELPHER_JOB="mine""#);
    }

    #[test]
    fn launcher_says_whether_all_ranks_are_on_this_machine() {
        for (assignments, one, several) in [
            ("RANK=0 WORLD_SIZE=6 LOCAL_WORLD_SIZE", 6, 3),
            ("OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=6 OMPI_COMM_WORLD_LOCAL_SIZE", 6, 1),
            (&format!("{STEP} SLURM_PROCID=0 SLURM_STEP_NUM_NODES"), 1, 2),
        ] {
            assert_eq!(
                read(&format!("{MASTER} {assignments}={one}")),
                "0/6 head:29500, one machine"
            );
            assert_eq!(read(&format!("{MASTER} {assignments}={several}")), "0/6 head:29500");
        }
    }

    #[test]
    fn address_needs_a_host_and_a_port() {
        for text in ["node-1.example:7", "192.0.2.1:65535", "[fd00::1]:7"] {
            assert_eq!(HostAndPort::parse(text).unwrap().to_string(), text);
        }
        for text in ["head", "head:", ":7", "head:0", "head:65536", "fd00::1:7", "tcp://head:7"] {
            assert_eq!(HostAndPort::parse(text), None, "{text}");
        }
    }
}
