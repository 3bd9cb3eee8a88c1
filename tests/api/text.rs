//! Addresses and keys as text, and through serde.

use weft::{Address, Buffer, Caps, Errno, Key, Rights};

use crate::query;

#[test]
fn an_address_comes_back_from_its_text_and_from_json() {
    let own = |provider| query(provider, Caps::MSG).open().unwrap().address().unwrap();
    let mut padded = own("tcp").to_vec();
    padded[12] = 1;
    for (address, start) in [
        (own("tcp"), "127.0.0.1:"),
        (own("shm"), "fi_shm://"),
        ("[fe80::1%3]:80".parse().unwrap(), "[fe80::1%3]:80"),
        (padded.into(), "0x0200"),
        (Address::from(&b"a://\x1b[2J\0"[..]), "0x613a2f2f1b"),
        (Address::default(), "0x"),
    ] {
        let text = address.to_string();
        assert!(text.starts_with(start), "{text}");
        assert_eq!(format!(" {text}\r\n").parse(), Ok(address.clone()));
        for json in [serde_json::to_string(&address), serde_json::to_string(&text)] {
            assert_eq!(serde_json::from_str::<Address>(&json.unwrap()).unwrap(), address);
        }
    }
    assert_eq!("0XAB".parse(), Ok(Address::from(vec![0xab])));
    for bad in ["", "localhost:80", "10.0.0.1", "0xabc", "a:// b"] {
        let error = bad.parse::<Address>().unwrap_err();
        assert!(error.to_string().starts_with(&format!("{bad:?} is neither")), "{error}");
    }
}

#[test]
fn a_key_comes_back_from_its_text_and_from_json() {
    let domain = query("shm", Caps::RMA).open_domain().unwrap();
    let key = domain.lease([Buffer::zeroed(300)], Rights::Read).unwrap().keys()[0].at(44);
    let text = key.to_string();
    assert!(text.ends_with("@2c+256"), "{text}");
    assert_eq!(format!(" {}\r\n", text.to_uppercase()).parse::<Key>().unwrap(), key);
    assert_eq!(serde_json::to_value(key).unwrap(), text);
    assert_eq!(serde_json::from_value::<Key>(text.into()).unwrap(), key);
    for bad in ["", "1@2", "1@2+x", "g@2+3", "1@2+3+4"] {
        assert_eq!(bad.parse::<Key>().unwrap_err().errno(), Errno::EINVAL);
    }
}
