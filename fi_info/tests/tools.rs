//! The tools as scripts call them. Endpoints are opened only on shm.

use std::process::Command;

fn run(program: &str, words: &[&str]) -> (Option<i32>, String, String) {
    let mut command = Command::new(program);
    let output = command.args(words).env_clear().env("FI_TCP_IFACE", "lo, it's").output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (output.status.code(), text(output.stdout), text(output.stderr))
}

fn fi_info(words: &[&str]) -> (Option<i32>, String, String) {
    run(env!("CARGO_BIN_EXE_fi_info"), words)
}

#[test]
fn the_summary_has_libfabrics_form_however_the_query_is_typed() {
    let clean = fi_info(&["-p", "shm", "-t", "FI_EP_RDM", "-c", "FI_MSG|FI_RMA"]);
    let fields: Vec<_> = clean.1.lines().map(|line| line.split_once(": ").unwrap().0).collect();
    assert_eq!(
        fields,
        ["provider", "    fabric", "    domain", "    version", "    type", "    protocol"]
    );
    assert!(clean.1.starts_with("provider: shm\n") && clean.1.contains("type: FI_EP_RDM\n"));
    assert_eq!(fi_info(&["--prov", " SHM\r\n", "--ep_type=rdm", "-c", " msg, fi_rma "]), clean);
    assert!(fi_info(&["-l"]).1.contains("shm:\n    version: 207.0\n"));
    assert!(fi_info(&["-p", "shm", "-v"]).1.starts_with("---\nfi_info:\n    caps: [ FI_MSG"));
    assert_eq!(fi_info(&["-p", "shm", "-i", "no such text"]).1, "");
}

#[test]
fn a_failing_query_points_to_the_reason() {
    let query = ["-p", "shm", "-c", "multicast"];
    let (status, output, complaint) = fi_info(&query);
    assert_eq!((status, &*output), (Some(61), ""));
    assert!(
        complaint.contains("fi_getinfo: -61 (No data available)\n") && complaint.contains("--why")
    );

    let (_, output, _) = fi_info(&[&query[..], &["--why"]].concat());
    assert!(
        output.starts_with("# shm (") && output.contains("caps: asked for FI_MULTICAST, offered")
    );

    let (status, output, _) = fi_info(&[&query[..], &["--json"]].concat());
    let answer: serde_json::Value = serde_json::from_str(&output).unwrap();
    assert_eq!((status, &answer["refusals"][0]["attribute"]), (Some(61), &"caps".into()));

    let (status, _, complaint) = fi_info(&["-c", "FI_MSG|FI_TELEPATHY"]);
    assert!(status == Some(2) && complaint.contains("\"FI_TELEPATHY\" is not one of FI_MSG"));
}

#[test]
fn json_lists_bits_by_their_c_names() {
    let output = fi_info(&["-p", "shm", "-c", "tagged", "--json"]).1;
    let offer = &serde_json::from_str::<serde_json::Value>(&output).unwrap()["offers"][0];
    assert_eq!((&offer["caps"][0], &offer["mode"]), (&"FI_TAGGED".into(), &serde_json::json!([])));
}

#[test]
fn a_bad_value_is_named_once_even_if_nothing_reads_it() {
    for (name, value) in
        [("FI_PEER_TIMEOUT", "soon"), ("FI_LOG_LEVEL", "loud"), ("FI_UDP_IFACE", "x9")]
    {
        let output =
            Command::new(env!("CARGO_BIN_EXE_fi_info")).env_clear().env(name, value).output();
        let warnings = String::from_utf8(output.unwrap().stderr).unwrap();
        assert!(
            warnings.lines().count() == 1 && warnings.contains(name) && warnings.contains(value),
            "{warnings}"
        );
    }
}

#[test]
fn a_shell_reads_the_settings_back() {
    let script = fi_info(&["-g", "tcp_iface"]).1 + "printf %s \"$FI_TCP_IFACE\"";
    let output = Command::new("sh").args(["-c", &script]).output().unwrap();
    assert_eq!(output.stdout, b"lo, it's");
}

#[test]
fn an_error_code_may_be_written_in_any_way() {
    let fi_strerror = |code| run(env!("CARGO_BIN_EXE_fi_strerror"), &[code]);
    for code in ["11", "-11", "013", "-0xB", " fi_eagain\n", "EAGAIN"] {
        assert_eq!(fi_strerror(code).1, "Resource temporarily unavailable\n", "{code:?}");
    }
    assert_eq!(fi_strerror("265").1, "The message was truncated\n");
    assert_eq!(fi_strerror("99999999999").0, Some(2));
}

#[test]
fn the_paths_follow_the_settings_that_choose_them() {
    let sends = |words: &[&str], setting: (&str, &str)| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_fi_info"));
        command.args(["--paths", "--json", "-t", "rdm"]).args(words).env_clear().envs([setting]);
        let all: serde_json::Value =
            serde_json::from_slice(&command.output().unwrap().stdout).unwrap();
        let paths =
            all["paths"][0]["paths"].as_array().unwrap().iter().filter(|it| it["verb"] == "send");
        let brief =
            paths.map(|it| format!("{} {} {}", it["bytes"]["start"], it["protocol"], it["copies"]));
        brief.collect::<Vec<_>>().join(", ").replace('"', "")
    };
    let shm = ["-p", "shm"];
    assert_eq!(
        sends(&shm, ("FI_SHM_DISABLE_CMA", "0")),
        "1 eager 2, 131073 rendezvous 1, 131073 rendezvous 2"
    );
    assert_eq!(sends(&shm, ("FI_SHM_DISABLE_CMA", "1")), "1 eager 2, 131073 rendezvous 2");
    let table = fi_info(&["-p", "shm", "--paths"]).1;
    assert!(
        table
            .lines()
            .any(|row| row.starts_with("  write") && row.contains("process_vm_writev, if")),
        "{table}"
    );
}
