use weft_api::Addressing;

use crate::name::{Name, Names, address_of};

#[test]
fn generated_addresses_differ_and_have_one_length() {
    let sources = [None, Some(&b"fi_shm://12\0"[..]), Some(b"fi_shm://a.long.host.name.example")];
    let [a, b, c] = sources.map(|source| Name::for_endpoint(source).unwrap().address());
    assert!(a != b && b != c && a.starts_with(b"fi_shm://"));
    assert_eq!([a.len(), b.len(), c.len()], [34; 3]);
    assert_eq!(Name::for_endpoint(Some(&a)).unwrap().address(), a);
    assert_eq!(Names.canonical(&a).unwrap(), a);
}

#[test]
fn a_server_and_its_clients_agree_on_node_and_service() {
    let server = address_of(Some("node1"), Some("9228")).unwrap();
    assert_eq!(&*server, b"fi_ns://node1:9228\0");
    assert_eq!(Name::for_endpoint(Some(&server)).unwrap().address(), server);
    assert_eq!(Names.resolve(Some(" Node1"), Some("9228\r\n")).unwrap(), server);
    assert_eq!(Names.resolve(Some("fi_other://node1:9228"), None).unwrap(), server);
    assert_eq!(Names.canonical(b"node1:9228\n\0padding").unwrap(), server);
}

#[test]
fn bad_addresses_are_refused_with_the_cause() {
    let long = [b'x'; 97];
    for (address, cause) in
        [(&b"fi_ns://\0"[..], "no name"), (b"\xff", "not text"), (&long, "96 bytes")]
    {
        assert!(Names.canonical(address).unwrap_err().to_string().contains(cause));
    }
}
