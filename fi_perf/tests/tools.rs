//! The tools between two processes, on loopback and shared memory.

use std::process::{Command, Output};

use serde_json::Value;

fn command(program: &str, words: &str) -> Command {
    let mut command = Command::new("timeout");
    command.args(["30", program]).args(words.split_whitespace());
    command.env("FI_TCP_IFACE", "lo").env("FI_UDP_IFACE", "lo");
    command
}

fn text(output: Output) -> Result<String, String> {
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

/// The server listens on every interface, so both sides run in a network of their own.
fn pingpong(server: &str, client: &str) -> [Result<String, String>; 2] {
    isolated(env!("CARGO_BIN_EXE_fi_pingpong"), [server, client], ["", ""])
}

/// Each side's shell runs its `first` command before its tool.
fn isolated(tool: &str, words: [&str; 2], first: [&str; 2]) -> [Result<String, String>; 2] {
    let script = r#"
        side() { "$0" "$@" 2>&1 || echo failed; }
        ip link set lo up || exit
        (eval "$3"; side $1 >&2) & (eval "$4"; side $2 127.0.0.1); wait"#;
    let mut both = command("unshare", "--map-root-user --net sh -c");
    let output = both.args([script, tool]).args(words).args(first).output().unwrap();
    [output.stderr, output.stdout].map(|bytes| match String::from_utf8(bytes).unwrap() {
        text if output.status.success() && !text.ends_with("failed\n") => Ok(text),
        text => Err(text),
    })
}

fn perftest(words: &str) -> Result<String, String> {
    text(command(env!("CARGO_BIN_EXE_fi_perftest"), &format!("--local {words}")).output().unwrap())
}

#[test]
fn pingpong_runs_on_each_kind_of_endpoint() {
    for (options, sizes) in [
        ("-p shm -m tagged", "64 256 1k 4k 64k 1m"),
        ("-p tcp -S 0", "0"),
        ("-p TCP -e Msg -S 96K", "96k"),
        ("-p udp", "64 256 1k"),
    ] {
        let options = format!("{options} -c -I 3");
        for table in pingpong(&options, &options) {
            let table = table.unwrap();
            let rows: Vec<Vec<_>> =
                table.lines().skip(1).map(|row| row.split_whitespace().collect()).collect();
            assert_eq!(rows.iter().map(|row| row[0]).collect::<Vec<_>>().join(" "), sizes);
            assert!(rows.iter().all(|row| row[1..3] == ["3", "=3"]), "{table}");
        }
    }
}

#[test]
fn pingpong_notices_wrong_data_and_a_peer_that_has_gone() {
    let [server, client] = pingpong("-p shm -S 8 -c", "-p shm -S 8");
    assert!(server.unwrap_err().contains("Error at iteration=1 size=8 byte=0"));
    assert!(client.unwrap_err().contains("the peer has gone"));
}

/// Each tool, with the words of its server and its client.
const TOOLS: [(&str, [&str; 2]); 2] = [
    (env!("CARGO_BIN_EXE_fi_pingpong"), ["-p tcp -e rdm -S 8 -I 100000000"; 2]),
    (env!("CARGO_BIN_EXE_fi_perftest"), ["", "send_lat -P tcp -c rdm -s 8 -D 25s"]),
];

#[test]
fn a_wrong_key_ends_both_sides_with_the_cause() {
    let key = concat!("export FI_AUTH_KEY_FILE=", env!("CARGO_MANIFEST_DIR"), "/Cargo.toml");
    for (tool, words) in TOOLS {
        let [server, client] = isolated(tool, words, [key, ""]).map(Result::unwrap_err);
        assert!(client.contains("FI_EKEYREJECTED"), "{client}");
        assert!(
            server.contains("FI_EKEYREJECTED") || server.contains("the peer has gone"),
            "{server}"
        );
    }
}

#[test]
fn a_blocked_data_path_ends_both_sides_with_the_cause() {
    let settings =
        "export FI_PEER_TIMEOUT=1 FI_TCP_PORT_LOW_RANGE=5000 FI_TCP_PORT_HIGH_RANGE=5009";
    // A rule that comes before the table of local addresses.
    let block = "ip rule add pref 5 ipproto tcp dport 5000-5009 blackhole; \
                 ip rule add pref 9 lookup local; ip rule del pref 0";
    let cases = [format!("{settings}; {block}"), format!("{settings}; (sleep 2; {block}) &")];
    std::thread::scope(|scope| {
        for ((tool, words), first) in
            TOOLS.into_iter().flat_map(|it| cases.iter().map(move |first| (it, first)))
        {
            scope.spawn(move || {
                let both = isolated(tool, words, [first, settings]).map(Result::unwrap_err);
                assert!(both.iter().all(|side| side.ends_with("failed\n")), "{both:?}");
                let causes = ["firewall", "FI_EHOSTUNREACH", "FI_ETIMEDOUT", "FI_EINVAL"];
                assert!(causes.iter().any(|cause| both.concat().contains(cause)), "{both:?}");
            });
        }
    });
}

#[test]
fn perftest_runs_every_test_with_its_data_checked() {
    for (verb, variant) in ["send", "tagged", "write", "read", "atomic"].into_iter().zip([
        "-P udp -c dgram -s 1,1k",
        "-P shm -s 8,70k",
        "-P tcp -c msg -s 8,70k",
        "-P shm -s 8,70k",
        "-P tcp",
    ]) {
        for (measure, figure) in [("lat", "median_us"), ("bw -b -q 2 -t 4", "megabytes_per_second")]
        {
            let rows = perftest(&format!("{verb}_{measure} {variant} -e -n 10 --validate --json"))
                .unwrap();
            assert_eq!(rows.lines().count(), if verb == "atomic" { 1 } else { 2 });
            for row in rows.lines().map(|row| serde_json::from_str::<Value>(row).unwrap()) {
                assert!(row["iterations"] == 10 && row[figure].as_f64().unwrap() > 0.0, "{row}");
            }
        }
    }
}

#[test]
fn perftest_prints_a_table_and_plots_it() {
    let plot = format!("{}/perftest-{}.svg", env!("CARGO_TARGET_TMPDIR"), std::process::id());
    let table = perftest(&format!("TAGGED_LAT -P shm -s 4k,8 -D 10ms --svg {plot}")).unwrap();
    let first_words: Vec<_> =
        table.lines().map(|row| row.split_whitespace().next().unwrap()).collect();
    assert_eq!(first_words, ["#", "#", "4096", "8"]);
    let svg = std::fs::read_to_string(&plot).unwrap();
    std::fs::remove_file(plot).unwrap();
    assert!(svg.starts_with("<svg") && svg.contains("tagged_lat on shm") && svg.contains("99.9%"));
}

#[test]
fn perftest_refuses_what_it_cannot_do_and_says_why() {
    for (words, cause) in [
        ("write_bw -P udp -c dgram", "no provider matches"),
        ("send_bw -P tpc", "no provider matches \"tpc\"; there are: "),
        ("send_bw -P udp -c dgram -s 1m", "longest message"),
        ("send_bw -P shm -t 0", "the depth is from 1"),
        ("send_bw -P shm -s 1g --validate", "would exceed 8 GiB"),
        ("send_lat -P shm --cpu 0,1023", "cannot run on CPU 1023"),
        ("send_lat -P shm --svg /proc/nowhere/plot.svg", "cannot write"),
    ] {
        let complaint = perftest(words).unwrap_err();
        assert!(complaint.contains(cause), "{words}: {complaint}");
    }
}
