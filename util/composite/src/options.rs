//! Endpoint options of several transports that act as one.

use weft_api::{EndpointOption, Errno, Error, Result};
use weft_transport::Transport;

fn is_known<T>(outcome: &Result<T>) -> bool {
    !outcome.as_ref().is_err_and(|error| error.errno() == Errno::ENOPROTOOPT)
}

/// The answer of the first transport that knows the option.
pub fn get<'a>(
    transports: impl IntoIterator<Item = &'a dyn Transport>,
    option: EndpointOption,
) -> Result<usize> {
    first_known(transports.into_iter().map(|transport| transport.option(option)))
}

fn first_known(mut answers: impl Iterator<Item = Result<usize>>) -> Result<usize> {
    answers.find(is_known).unwrap_or(Err(Errno::ENOPROTOOPT.into()))
}

/// Sets the option on each transport that knows it, up to the first that refuses the value.
pub fn set(
    transports: &mut [Box<dyn Transport>],
    option: EndpointOption,
    value: usize,
) -> Result<()> {
    all_known(transports.iter_mut().map(|transport| transport.set_option(option, value)))
}

/// Takes an option that no transport knows as set.
pub(crate) fn unless_unknown(error: Error) -> Result<()> {
    if error.errno() == Errno::ENOPROTOOPT { Ok(()) } else { Err(error) }
}

fn all_known(outcomes: impl Iterator<Item = Result<()>>) -> Result<()> {
    let mut known = outcomes.filter(is_known).peekable();
    known.peek().ok_or(Errno::ENOPROTOOPT)?;
    known.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn unknown<T>() -> Result<T> {
        Err(Errno::ENOPROTOOPT.into())
    }

    #[test]
    fn only_transports_that_know_an_option_have_a_say() {
        assert_eq!(first_known([unknown(), Ok(1), Ok(2)].into_iter()), Ok(1));
        assert_eq!(first_known([unknown(), unknown()].into_iter()), unknown());
        assert_eq!(all_known([unknown(), Ok(())].into_iter()), Ok(()));
        assert_eq!(all_known([unknown(), unknown()].into_iter()), unknown());
        let refused = || Err(Errno::EINVAL.into());
        assert_eq!(all_known([Ok(()), unknown(), refused()].into_iter()), refused());
    }
}
