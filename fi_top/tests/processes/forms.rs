//! The tables, JSON and Prometheus's format.

use serde_json::{Value, json};

use crate::actor::Actor;
use crate::{eventually, fi_top, has_line, pair};

fn process(actor: &Actor) -> Value {
    let snapshot: Value = serde_json::from_str(&fi_top(&["--json"], &[actor]).unwrap()).unwrap();
    snapshot["processes"][0].clone()
}

pub fn the_tables_show_peers_queues_and_rates() {
    let [mut a, mut b] = pair("tcp", &[]);
    // More than one step of the answer takes.
    (0..700).for_each(|_| b.tell("recv 7"));
    a.tell("send 8 8");
    a.tell("finish");
    let text = eventually(
        &["-d", " 0.1s"],
        &[&a, &b],
        &[
            "PID*RANK*NAME*STATE*PROVIDER*PEERS*OUT/s*IN/s*WAIT*POST*UNEXP",
            &format!("{}*1*active*tcp*1*0*0*0*700*2", b.pid()),
            "  rank 0 127.0.0.1:*tcp*open",
            "  posted*700*tag 7*rank 0",
            "  unexpected*2*tag 8*rank 0",
        ],
    );
    let (sender, receiver) = (process(&a), process(&b));
    let link = &sender["endpoints"][0]["links"][0];
    assert_eq!(link["peer"]["incarnation"], receiver["endpoints"][0]["incarnation"]);
    assert_eq!([&link["sent_messages"], &link["operations"], &link["entry"]], [2, 0, 0]);
    assert_eq!(receiver["endpoints"][0]["links"][0]["received_messages"], 2);
    assert!(link["retransmissions"].is_u64());
    assert!(!format!("{text}{sender}{receiver}").contains("SECRET"));
    let metrics = fi_top(&["--prometheus"], &[&a, &b]).unwrap();
    for line in [
        "# TYPE weft_peer_sent_messages_total counter",
        "weft_peer_sent_messages_total{*rank=\"0\"} 2",
        "weft_endpoint_posted_receives{*provider=\"tcp\"*rank=\"1\"} 700",
    ] {
        assert!(has_line(&metrics, line), "{line}\n{metrics}");
    }

    let [mut a, _b] = pair("shm", &[]);
    let rates = std::thread::scope(|scope| {
        let pid = a.pid();
        let top = scope.spawn(move || fi_top(&["-d1", &pid], &[]).unwrap());
        while !top.is_finished() {
            a.tell("send 1 8");
        }
        top.join().unwrap()
    });
    let row: Vec<&str> = rates.lines().nth(1).unwrap().split_whitespace().collect();
    assert!(row[6] != "0" && row[7] == "0", "{rates}");
}

pub fn a_layer_hides_its_lower_endpoints_and_udp_is_listed() {
    for provider in ["tcp;ofi_rxm", "udp;ofi_rxd"] {
        let [a, _b] = pair(provider, &[]);
        let endpoints = process(&a)["endpoints"].as_array().unwrap().clone();
        assert_eq!(endpoints.iter().map(|it| &it["provider"]).collect::<Vec<_>>(), [provider]);
        assert_eq!(endpoints[0]["links"][0]["retransmissions"].is_u64(), provider.ends_with("rxd"));
    }
    let [a, _b] = pair("lnx", &[("FI_LNX_PROV_LINKS", "shm+tcp:lo")]);
    assert_eq!(process(&a)["endpoints"][0]["links"][0]["transport"], "shm");
    let [a, _b] = pair("tcp;ofi_mrail", &[("FI_OFI_MRAIL_ADDR", "127.0.0.1,127.0.0.1")]);
    assert_eq!(process(&a)["endpoints"][0]["links"][0]["rails"][1], 2);

    let mut plain = Actor::start("udp", 0, &[]);
    plain.tell("recv-untagged");
    let endpoint = &process(&plain)["endpoints"][0];
    assert_eq!([&endpoint["provider"], &endpoint["posted"]], [&json!("udp"), &json!(1)]);
}

pub fn names_stay_text_in_every_form() {
    let mut a = Actor::start("shm", 0, &[]);
    a.tell("name a\"\\|\x1b[2J\u{9b}\t");
    a.tell("away");
    assert_eq!(process(&a)["name"], "a\"\\\n\x1b[2J\u{9b}\t");
    for (option, spelled) in [
        ("--json", r#"a\"\\\n\u001b[2J\u009b\t"#),
        ("--prometheus", r#"name="a\"\\\\n\\u{1b}[2J\\u{9b}\\t""#),
        ("--why", r#"(a"\\n\u{1b}[2J\u{9b}\t, pid"#),
        ("-d0", r#"  a"\\n\u{1b}[2J\u{9b}\t  "#),
    ] {
        let text = eventually(&[option], &[&a], &[spelled]);
        assert!(!text.contains(|c: char| c.is_control() && c != '\n'), "{text:?}");
    }
}

pub fn a_missing_process_or_a_bad_file_is_explained() {
    let hidden = Actor::start("shm", 0, &[("FI_INSPECT", "No")]);
    assert!(fi_top(&["--json"], &[&hidden]).unwrap_err().contains("FI_INSPECT=no"));
    assert!(fi_top(&["2147483647"], &[]).unwrap_err().contains("there is no process 2147483647"));
    let file = tempfile::NamedTempFile::new().unwrap();
    for (content, cause) in
        [("", "it is empty"), ("PID", "no output of fi_top"), (r#"{"version":2}"#, "version 2")]
    {
        std::fs::write(&file, content).unwrap();
        let complaint = fi_top(&["--why", file.path().to_str().unwrap()], &[]).unwrap_err();
        assert!(complaint.contains(cause), "{complaint}");
    }
}
