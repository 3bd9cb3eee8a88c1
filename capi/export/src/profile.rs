//! `fid_profile`: libfabric's variables, read from the counts that `fi_top` shows. It has no events.

use std::ffi::CStr;
use std::sync::Weak;

use weft_api::Datatype;
use weft_api::insight::Census;

use crate::kind;
use crate::object::pointer;
use crate::prelude::*;

/// Its number, its name in libfabric, what it is, and its value unless that is the queue.
struct Variable(u32, &'static CStr, &'static CStr, Option<fn(&Census) -> u64>);

static VARIABLES: [Variable; 7] = [
    Variable(
        FI_VAR_UNEXP_MSG_CNT,
        c"pvar_unexp_msg_cnt",
        c"Messages that wait for a receive",
        Some(|it| it.unexpected),
    ),
    Variable(FI_VAR_UNEXP_MSG_QUEUE, c"pvar_unexp_msg_queue", c"An entry for each of those", None),
    Variable(
        FI_VAR_MSG_QUEUE_CNT,
        c"pvar_msg_queue_cnt",
        c"Links that were ever begun",
        Some(|it| it.requested + it.accepted),
    ),
    Variable(
        FI_VAR_CONNECTION_CNT,
        c"pvar_connection_cnt",
        c"Links that are open",
        Some(|it| it.open),
    ),
    Variable(FI_VAR_CONN_REQUEST, c"pvar_conn_request", c"Calls to peers", Some(|it| it.requested)),
    Variable(
        FI_VAR_CONN_ACCEPT,
        c"pvar_conn_accept",
        c"Calls of peers that were accepted",
        Some(|it| it.accepted),
    ),
    Variable(
        FI_VAR_CONN_REJECT,
        c"pvar_conn_reject",
        c"Calls to peers that ended unanswered or refused",
        Some(|it| it.refused),
    ),
];

impl Variable {
    fn description(&self) -> fi_profile_desc {
        let Self(id, name, desc, value) = *self;
        let (datatype_sel, datatype, size) = match value {
            Some(_) => (fi_primitive_type, fi_profile_datatype { primitive: Datatype::UINT64 }, 8),
            None => {
                let entry = fi_profile_datatype { defined: FI_TYPE_CQ_ERR_ENTRY };
                (fi_defined_type, entry, size_of::<fi_cq_err_entry>())
            }
        };
        let (name, desc) = (name.as_ptr(), desc.as_ptr());
        fi_profile_desc { id, datatype_sel, datatype, flags: 0, size, name, desc }
    }
}

struct Profile {
    /// It does not keep the endpoint open: on libfabric that may close first.
    endpoint: Weak<dyn api::Endpoint>,
    /// Between `fi_profile_start_reads` and `fi_profile_end_reads`.
    held: Mutex<Option<Census>>,
}

impl Kind for Profile {
    kind!(Profile, fid_profile, "profile");
}

/// Opens the profile of an endpoint that has one. Gives the address of its `ops`, as the header wants.
pub(crate) fn open(
    endpoint: &Arc<dyn api::Endpoint>,
    name: &str,
    context: Context,
) -> Option<*mut c_void> {
    if name != "fi_profile_ops" || endpoint.census(0).is_err() {
        return None;
    }
    let header = Object::<Profile>::header(FI_CLASS_PROFILE, context);
    let profile = Profile { endpoint: Arc::downgrade(endpoint), held: Mutex::default() };
    let opened = Object::open(fid_profile { fid: header, ops: pointer(&OPERATIONS) }, profile);
    Some(opened.as_ptr().wrapping_byte_add(std::mem::offset_of!(fid_profile, ops)).cast())
}

impl Profile {
    fn take_census(&self, envelopes: usize) -> Result<Census> {
        let closed = || Errno::EOPBADSTATE.because("the profile's endpoint has closed");
        self.endpoint.upgrade().ok_or_else(closed)?.census(envelopes)
    }

    /// Stores as many whole values as fit `size` bytes, and returns their bytes. `size` is set to
    /// what all of them need.
    unsafe fn read(&self, id: u32, data: *mut c_void, size: &mut usize) -> Result<usize> {
        let unknown = || Errno::EINVAL.because(format!("the profile has no variable {id}"));
        let variable = VARIABLES.iter().find(|it| it.0 == id).ok_or_else(unknown)?;
        let each = variable.description().size;
        let room = if data.is_null() { 0 } else { *size / each };
        let mut held = locked(&self.held);
        let census = match &mut *held {
            Some(held) => &*held,
            None => &self.take_census(if variable.3.is_some() { 0 } else { room })?,
        };
        let Some(value) = variable.3 else {
            *size = census.unexpected as usize * each;
            let envelopes = &census.envelopes[..room.min(census.envelopes.len())];
            for (at, &envelope) in envelopes.iter().enumerate() {
                // SAFETY: there is room, zeros are a valid entry, and one starts with a completion.
                unsafe {
                    let entry = data.cast::<fi_cq_err_entry>().add(at);
                    entry.write_bytes(0, 1);
                    entry.cast::<api::Completion>().write(envelope);
                    (*entry).src_addr = PeerId::ANY;
                }
            }
            return Ok(envelopes.len() * each);
        };
        *size = each;
        if room == 0 {
            return Err(Errno::ETOOSMALL.because("the variable has 8 bytes"));
        }
        // SAFETY: there is room.
        unsafe { data.cast::<u64>().write_unaligned(value(census)) };
        Ok(each)
    }
}

static OPERATIONS: fi_profile_ops = table!(fi_profile_ops {
    reset: |_profile, _flags| Ok(()),
    query_vars: |_profile, list, count| {
        let room = std::mem::replace(required_mut(count, "count")?, VARIABLES.len());
        let listed = if list.is_null() { 0 } else { room.min(VARIABLES.len()) };
        (0..listed).for_each(|at| list.add(at).write(VARIABLES[at].description()));
        Ok(listed)
    },
    query_events: |_profile, _list, count| {
        *required_mut(count, "count")? = 0;
        Ok(0_usize)
    },
    read_var: |profile, id, data, size| {
        Object::<Profile>::at(profile).read(id, data, required_mut(size, "size")?)
    },
    reg_callback: |_profile, event, _callback, _context| {
        Err::<(), _>(Errno::EINVAL.because(format!("the profile has no event {event}")))
    },
    start_reads: |profile, _flags| {
        let profile = Object::<Profile>::at(profile);
        *locked(&profile.held) = Some(profile.take_census(usize::MAX)?);
        Ok(())
    },
    end_reads: |profile, _flags| {
        *locked(&Object::<Profile>::at(profile).held) = None;
        Ok(())
    },
});
