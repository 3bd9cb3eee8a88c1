//! Endpoint options of several transports that act as one.

use weft_api::{EndpointOption, Errno, Result};
use weft_transport::Transport;

fn is_known<T>(outcome: &Result<T>) -> bool {
    !outcome.as_ref().is_err_and(|error| error.errno() == Errno::ENOPROTOOPT)
}

/// The answer of the first transport that knows the option.
pub fn get<'a>(
    transports: impl IntoIterator<Item = &'a dyn Transport>,
    option: EndpointOption,
) -> Result<usize> {
    let mut answers = transports.into_iter().map(|transport| transport.option(option));
    answers.find(is_known).unwrap_or(Err(Errno::ENOPROTOOPT.into()))
}

/// Sets the option on each transport that knows it, up to the first that refuses the value.
pub fn set(
    transports: &mut [Box<dyn Transport>],
    option: EndpointOption,
    value: usize,
) -> Result<()> {
    let outcomes = transports.iter_mut().map(|transport| transport.set_option(option, value));
    let mut known = outcomes.filter(is_known).peekable();
    known.peek().ok_or(Errno::ENOPROTOOPT)?;
    known.collect()
}
