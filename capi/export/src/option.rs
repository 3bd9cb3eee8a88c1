//! Endpoint options, which are a `bool`, an `int` or a `size_t` in C.

use weft_api::EndpointOption;

use crate::prelude::*;

fn option(level: c_int, name: c_int) -> Result<EndpointOption> {
    match level {
        FI_OPT_ENDPOINT => Ok(EndpointOption(name as u32)),
        _ => Err(Errno::ENOPROTOOPT.because(format!("there is no level {level}"))),
    }
}

/// `fi_getopt`.
pub(crate) unsafe fn get(
    level: c_int,
    name: c_int,
    out: *mut c_void,
    len: *mut usize,
    ask: impl FnOnce(EndpointOption) -> Result<usize>,
) -> Result<()> {
    let option = option(level, name)?;
    let (value, width) = (ask(option).map_err(|error| error.during(option))?, option_width(option));
    // SAFETY: `out` is null or has `*len` bytes.
    unsafe {
        if std::mem::replace(required_mut(len, "optlen")?, width) < width {
            return Err(Errno::ETOOSMALL.because(format!("{option} has {width} bytes")));
        }
        match width {
            1 => *required_mut(out.cast(), "optval")? = u8::from(value != 0),
            4 => *required_mut(out.cast(), "optval")? = (value as c_int).to_ne_bytes(),
            _ => *required_mut(out.cast(), "optval")? = value.to_ne_bytes(),
        }
    }
    Ok(())
}

/// The arguments of `fi_setopt`. A number of any of the three widths will do.
pub(crate) unsafe fn read(
    level: c_int,
    name: c_int,
    value: *const c_void,
    len: usize,
) -> Result<(EndpointOption, usize)> {
    let option = option(level, name)?;
    // SAFETY: `value` is null or has `len` bytes.
    let value = unsafe {
        match len {
            1 => usize::from(*required(value.cast::<u8>(), "optval")?),
            4 => u32::from_ne_bytes(*required(value.cast(), "optval")?) as usize,
            8 => usize::from_ne_bytes(*required(value.cast(), "optval")?),
            _ if option.name().is_none() => return Err(Errno::ENOPROTOOPT.into()),
            _ => {
                let reason = format!("{option} has {} bytes, not {len}", option_width(option));
                return Err(Errno::EINVAL.because(reason));
            }
        }
    };
    Ok((option, value))
}
