//! The text of settings, as every type, and as a choice of interfaces and of providers.

use std::fmt::Debug;
use std::path::PathBuf;
use std::time::Duration;

use weft_api::settings::{self, Setting, Value};
use weft_api::{Datatype, Info, Query, Registry, ip};

pub fn run(input: &[u8]) {
    let text = &*String::from_utf8_lossy(input);
    parse::<bool>(text);
    parse::<u16>(text);
    parse::<i32>(text);
    parse::<u64>(text);
    parse::<f64>(text);
    parse::<Duration>(text);
    parse::<String>(text);
    parse::<PathBuf>(text);
    parse::<Option<usize>>(text);
    if let Ok(size) = Setting::<usize>::new("FI_FUZZ", "", "").within(3, 1 << 20).parse(text) {
        assert!((3..=1 << 20).contains(&size));
    }
    if let Ok(word) = Setting::<String>::new("FI_FUZZ", "", "").one_of(&["on", "Off"]).parse(text) {
        assert!(word == "on" || word == "Off");
    }
    if let Some(list) = parse::<Vec<String>>(text) {
        drop(ip::select(&list));
    }
    settings::variable(Some(text), text);
    Datatype::from_name(text);

    let mut hints = Info::default();
    hints.fabric.prov_name = Some(text.into());
    let query = Query { hints: Some(&hints), ..Query::default() };
    assert!(Registry::builder().build().offers(&query).is_err());
}

/// Spaces and line ends around a value change nothing.
fn parse<T: Value + PartialEq + Debug>(text: &str) -> Option<T> {
    let setting = Setting::<T>::new("FI_FUZZ", "", "");
    let value = setting.parse(text).ok();
    assert_eq!(value, setting.parse(&format!(" {text}\r\n")).ok());
    value
}
