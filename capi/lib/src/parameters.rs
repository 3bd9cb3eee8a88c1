//! `fi_param_*` and `fi_getparams`.

use std::ffi::{c_char, c_int, c_void};

use weft_abi::*;
use weft_api::Errno;
use weft_api::settings::{self, Definition, Kind, Reading};
use weft_export::{required, required_mut};

use crate::log::name_of;
use crate::{enter, intern};

#[unsafe(no_mangle)]
unsafe extern "C" fn weft_param_define(
    provider: *const fi_provider,
    name: *const c_char,
    kind: fi_param_type,
    help: *const c_char,
) -> c_int {
    enter("fi_param_define", || {
        let kind = match kind {
            FI_PARAM_STRING => Kind::String,
            FI_PARAM_INT => Kind::Int,
            FI_PARAM_BOOL => Kind::Bool,
            FI_PARAM_SIZE_T => Kind::Size,
            _ => return Err(Errno::EINVAL.because(format!("there is no type {kind}"))),
        };
        // SAFETY: the caller's promise.
        let (provider, name, help) =
            unsafe { (name_of(provider), heap::text(name), heap::text(help)) };
        let (name, help) = (name.unwrap_or_default(), help.unwrap_or_default());
        settings::define(provider.as_deref(), &name, kind, &help)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn fi_param_get(
    provider: *const fi_provider,
    name: *const c_char,
    value: *mut c_void,
) -> c_int {
    // SAFETY: the caller's promise; `value` has the type that the parameter was defined with.
    enter("fi_param_get", || unsafe {
        required(name, "param_name")?;
        required(value, "value")?;
        let name = heap::text(name).unwrap_or_default();
        let variable = settings::variable(name_of(provider).as_deref(), &name);
        match settings::read(&variable).map_err(|error| error.during(&variable))? {
            Reading::String(text) => value.cast::<*const c_char>().write(intern(&text).as_ptr()),
            Reading::Int(number) => value.cast::<c_int>().write(number),
            Reading::Bool(yes) => value.cast::<c_int>().write(yes.into()),
            Reading::Size(size) => value.cast::<usize>().write(size),
        }
        Ok(())
    })
}

fn parameter(setting: &Definition) -> fi_param {
    let help = match setting.default.as_str() {
        "" => setting.help.clone(),
        default => format!("{} (default: {default})", setting.help),
    };
    fi_param {
        name: heap::string(Some(&setting.name)),
        r#type: setting.kind as fi_param_type,
        help_string: heap::string(Some(&help)),
        value: heap::string(setting.value().as_deref()),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn fi_getparams(out: *mut *mut fi_param, count: *mut c_int) -> c_int {
    enter("fi_getparams", || {
        // SAFETY: the caller's promise.
        let (out, count) = unsafe { (required_mut(out, "params")?, required_mut(count, "count")?) };
        // Providers declare their settings as they are registered.
        weft::raw::registry();
        let parameters: Vec<_> = settings::all().iter().map(parameter).collect();
        // An entry without a name ends the list.
        (*out, *count) = (heap::array(&parameters, 1), parameters.len() as c_int);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn fi_freeparams(list: *mut fi_param) {
    // SAFETY: the list is null or came from `fi_getparams`.
    unsafe {
        let mut next = list;
        while let Some(entry) = next.as_ref().filter(|entry| !entry.name.is_null()) {
            for text in [entry.name, entry.help_string, entry.value] {
                heap::free(text.cast_mut());
            }
            next = next.add(1);
        }
        heap::free(list);
    }
}
