use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use super::*;
use crate::Error;

fn resolve(config: Config, variables: &[(&str, &str)]) -> Result<Settings> {
    config.resolve_in(&variables.iter().copied().collect())
}

fn read(name: &str, value: &str) -> Settings {
    resolve(Config::new(), &[(name, value)]).unwrap()
}

#[track_caller]
fn assert_refused(result: Result<Settings>, variable: &str) {
    match result {
        Err(Error::Setting { name, .. }) => assert_eq!(name, variable),
        other => panic!("{variable} gave {other:?}"),
    }
}

#[test]
fn sizes_are_read_as_people_type_them() {
    for text in ["65536", "64k", "64K", "64 KiB", "64kb", " 64 kib ", "65_536", "0.0625M"] {
        assert_eq!(read("TELPHER_EAGER_LIMIT", text).eager_limit, 65536, "{text}");
    }
    assert_eq!(read("TELPHER_RECV_VEC_LIMIT", "1.5 GiB").recv_vec_limit, 3 << 29);
    assert_eq!(read("TELPHER_UNEXPECTED_BYTES", "0").unexpected_bytes, 0);
}

#[test]
fn times_are_read_as_people_type_them() {
    for text in ["90", "90s", "90 S", "1.5 min", "1m 30s", "90000ms", "90 seconds", "1.5M"] {
        assert_eq!(read("TELPHER_START_TIMEOUT", text).start_timeout.as_secs(), 90, "{text}");
    }
}

#[test]
fn names_and_addresses_are_read_as_people_type_them() {
    assert_eq!(read("TELPHER_TRANSPORT", "RDMA").transport, Some(TransportKind::Rdma));
    assert_eq!(read("TELPHER_TRANSPORT", " shm\n").transport, Some(TransportKind::Shm));
    assert_eq!(read("TELPHER_TRANSPORT", "Auto").transport, None);
    assert_eq!(read("TELPHER_TRANSPORT", "").transport, None);
    assert_eq!(read("TELPHER_TRANSPORT", "Tcp").transport, Some(TransportKind::Tcp));
    let network = read("TELPHER_NETWORK", " [::1], ib0.8001 ,10.1.0.0/16").network;
    assert_eq!(network.to_string(), "::1,ib0.8001,10.1.0.0/16");
}

#[test]
fn rdma_settings_are_read_as_people_type_them() {
    for text in ["104", " 104\n", "0x68", "0X68", "dscp 26", "DSCP26", "dscp=0x1A"] {
        assert_eq!(read("TELPHER_TRAFFIC_CLASS", text).traffic_class, Some(104), "{text}");
    }
    assert_eq!(read("TELPHER_SERVICE_LEVEL", "0").service_level, Some(0));
    assert_eq!(read("TELPHER_SERVICE_LEVEL", "Auto").service_level, None);
    assert_eq!(read("TELPHER_PINNED_BUDGET", "1.5 GB").pinned_budget, Some(3 << 29));
    for (name, text) in [
        ("TELPHER_TRAFFIC_CLASS", "256"),
        ("TELPHER_TRAFFIC_CLASS", "dscp 64"),
        ("TELPHER_SERVICE_LEVEL", "16"),
        ("TELPHER_SERVICE_LEVEL", "-1"),
        ("TELPHER_PINNED_BUDGET", "64"),
    ] {
        assert_refused(resolve(Config::new(), &[(name, text)]), name);
    }
    assert_refused(resolve(Config::new().service_level(16), &[]), "TELPHER_SERVICE_LEVEL");
}

#[test]
fn builder_beats_environment_beats_default() {
    let variables = [
        ("TELPHER_EAGER_LIMIT", "1k"),
        ("TELPHER_QUEUE_DEPTH", "8"),
        ("TELPHER_TRANSPORT", "rdma"),
    ];
    let config = Config::new().eager_limit(100).transport(TransportChoice::Auto);
    let settings = resolve(config, &variables).unwrap();
    assert_eq!((settings.eager_limit, settings.transport), (100, None));
    assert_eq!(settings.queue_depth, Some(8));
    assert_eq!(settings.buffered_bytes, Settings::default().buffered_bytes);

    let flag_not_given = resolve(Config::new().transport(None), &variables).unwrap();
    assert_eq!(flag_not_given.transport, Some(TransportKind::Rdma));
}

#[test]
fn hang_report_can_be_turned_off_in_words_and_an_error_debugs_as_its_message() {
    for off in ["none", "OFF", "0"] {
        assert_eq!(
            resolve(Config::new(), &[("TELPHER_HANG_REPORT", off)]).unwrap().hang_report,
            None
        );
    }
    let never = Config::new().hang_report(Duration::ZERO);
    assert_eq!(resolve(never, &[("TELPHER_HANG_REPORT", "5")]).unwrap().hang_report, None);
    let error = resolve(Config::new(), &[("TELPHER_LINK_TIMEOUT", "off")]).unwrap_err();
    assert!(format!("{error:?}").starts_with("TELPHER_LINK_TIMEOUT cannot be `off`"));
}

#[test]
fn every_setting_is_described_in_a_form_that_reads_back() {
    let config = Config::new()
        .transport(TransportKind::Shm)
        .eager_limit(1001)
        .unexpected_bytes(2 << 10)
        .unexpected_messages(3)
        .buffered_bytes(4 << 20)
        .recv_vec_limit(5 << 30)
        .queue_depth(6)
        .traffic_class(106)
        .service_level(3)
        .pinned_budget(7 << 20)
        .network("192.0.2.7")
        .link_timeout(Duration::from_secs(9))
        .start_timeout(Duration::from_millis(8500))
        .connect_timeout(Duration::from_secs(7))
        .max_connections(10)
        .max_handshakes(11)
        .hang_report(Duration::from_secs(12))
        .trace("Runs/trace 1.json")
        .keep_going(true)
        .keyless(true);
    let rows = resolve(config.clone(), &[]).unwrap().description;
    let values: Vec<_> = rows.iter().map(|(_, value)| value).collect();
    assert_eq!(
        values,
        [
            "shm",
            "1001",
            "2 KiB",
            "3",
            "4 MiB",
            "5 GiB",
            "6",
            "192.0.2.7",
            "106",
            "3",
            "7 MiB",
            "9s",
            "8s 500ms",
            "7s",
            "10",
            "11",
            "12s",
            "Runs/trace 1.json",
            "yes",
            "yes"
        ]
    );

    for config in [config, Config::new()] {
        let rows = resolve(config, &[]).unwrap().description;
        let environment: Environment = rows.iter().cloned().collect();
        assert_eq!(environment.unknown_names().count(), 0);
        assert_eq!(Config::new().resolve_in(&environment).unwrap().description, rows);
    }
}

#[test]
fn bad_value_is_an_error_that_names_its_variable() {
    for (name, values) in [
        ("TELPHER_TRANSPORT", &["udp", "in-process", "shm,rdma"][..]),
        ("TELPHER_EAGER_LIMIT", &["-1", "k", "64 kg", "lots", "1e30", "99999999999999999999"]),
        ("TELPHER_UNEXPECTED_MESSAGES", &["0", "2G"]),
        ("TELPHER_QUEUE_DEPTH", &["3", "65537"]),
        (
            "TELPHER_NETWORK",
            &["eth0,", "eth0 eth1", "192.0.2.1:80", "0.0.0.0", "10.1/16", "::/129"],
        ),
        ("TELPHER_LINK_TIMEOUT", &["1", "13h"]),
        ("TELPHER_HANG_REPORT", &["on", "1us"]),
        ("TELPHER_KEY", &["auto", "AUTO"]),
        ("TELPHER_START_TIMEOUT", &["0", "-1", "nan", "inf", "1e300", "soon", "1 year"]),
    ] {
        for value in values {
            assert_refused(resolve(Config::new(), &[(name, value)]), name);
        }
    }
    let not_text = [("TELPHER_EAGER_LIMIT", OsStr::from_bytes(b"1\xff"))].into_iter().collect();
    assert_refused(Config::new().resolve_in(&not_text), "TELPHER_EAGER_LIMIT");
}

#[test]
fn bad_value_in_the_builder_is_an_error_too() {
    assert_refused(resolve(Config::new().queue_depth(3), &[]), "TELPHER_QUEUE_DEPTH");
    assert_refused(resolve(Config::new().network("10.1.0"), &[]), "TELPHER_NETWORK");
    let forever = Config::new().start_timeout(Duration::MAX);
    assert_refused(resolve(forever, &[]), "TELPHER_START_TIMEOUT");
}

#[test]
fn only_misspelt_names_are_unknown() {
    let names =
        ["PATH", "TELPHER_EAGER", "TELPHER_RANK", "TELPHER_TEST_X", "TELPHER_DATATYPE_CASES"];
    let environment: Environment = names.into_iter().map(|name| (name, "1")).collect();
    assert_eq!(environment.unknown_names().collect::<Vec<_>>(), ["TELPHER_EAGER"]);
}

#[test]
fn misspelt_name_is_told_the_one_that_it_is_close_to() {
    for (typed, meant) in [
        ("TELPHER_EAGER_LIMT", "TELPHER_EAGER_LIMIT"),
        ("TELPHER_TRANSPORTS", "TELPHER_TRANSPORT"),
        ("TELPHER_LINK_TIME_OUT", "TELPHER_LINK_TIMEOUT"),
        ("TELPHER_RNAK", "TELPHER_RANK"),
    ] {
        assert_eq!(variables::advice(typed), format!("did you mean {meant}?"));
    }
    for typed in ["TELPHER_LOG", "TELPHER_HOME", "TELPHER_THREADS"] {
        assert_eq!(variables::advice(typed), "`telpher info` lists them");
    }
}
