//! Kernels and sandboxes that refuse a call which only makes things faster.

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, seccomp_data, sock_filter};

use crate::harness::prelude::*;

pub fn cases() -> Vec<Case> {
    vec![
        case!(optional_socket_options_may_be_refused, All, only: Some("tcp")),
        case!(optional_socket_options_may_be_refused, All, only: Some("udp")),
        case!(membarrier_may_be_forbidden_later, Rdm, only: Some("shm")),
    ]
}

/// From now on, all threads get that error from that system call with those arguments.
fn refuse(job: &Job, call: libc::c_long, arguments: &[(usize, i32)], error: i32) {
    let step =
        |code: u32, k: u32, jf: usize| sock_filter { code: code as u16, jt: 0, jf: jf as u8, k };
    let argument = |&(index, value)| (std::mem::offset_of!(seccomp_data, args) + 8 * index, value);
    let wanted = [(0, call as i32)].into_iter().chain(arguments.iter().map(argument));
    let mut program = Vec::new();
    for (done, (offset, value)) in wanted.enumerate() {
        program.push(step(BPF_LD | BPF_W | BPF_ABS, offset as u32, 0));
        program.push(step(
            BPF_JMP | BPF_JEQ | BPF_K,
            value as u32,
            2 * (arguments.len() - done) + 1,
        ));
    }
    program.push(step(BPF_RET | BPF_K, libc::SECCOMP_RET_ERRNO | error as u32, 0));
    program.push(step(BPF_RET | BPF_K, libc::SECCOMP_RET_ALLOW, 0));
    let program = libc::sock_fprog { len: program.len() as u16, filter: program.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true).unwrap();
    let (set, flags) = (libc::SECCOMP_SET_MODE_FILTER, libc::SECCOMP_FILTER_FLAG_TSYNC);
    // SAFETY: the program is valid for the length of the call.
    if unsafe { libc::syscall(libc::SYS_seccomp, set, flags, &raw const program) } != 0 {
        job.skip(format_args!("no seccomp filter: {}", std::io::Error::last_os_error()));
    }
}

fn optional_socket_options_may_be_refused(job: &Job) {
    for (level, name) in
        [(libc::SOL_UDP, libc::UDP_GRO), (libc::SOL_IP, libc::IP_BIND_ADDRESS_NO_PORT)]
    {
        refuse(job, libc::SYS_setsockopt, &[(1, level), (2, name)], libc::ENOPROTOOPT);
    }
    let node = job.open(Caps::MSG);
    for len in node.few_sizes() {
        let (out, back) = (node.payload(len, len), [(); 2].map(|()| node.buffer(len)));
        let receives = back.each_ref().map(|buffer| node.any().recv(buffer));
        node.barrier();
        let sends =
            [Flags::MORE, Flags::empty()].map(|flags| node.to(job.other()).flags(flags).send(&out));
        node.all_done(sends.into_iter().chain(receives));
        back.iter().for_each(|buffer| buffer.holds(len));
    }
}

/// The service thread then has to take a lock that is biased to the thread which has left.
fn membarrier_may_be_forbidden_later(job: &Job) {
    let node = job.open(
        Wish::new(Caps::TAGGED).threaded().with(|wish| wish.hints.domain.progress = Progress::AUTO),
    );
    node.greet(job.other());
    if job.rank == 0 {
        job.hear(1);
        node.to(1).tag(1).flags(Flags::DELIVERY_COMPLETE).give(1, 8);
        return job.tell(1, &[]);
    }
    (0..20_000).for_each(|_| node.progress());
    refuse(job, libc::SYS_membarrier, &[], libc::EPERM);
    job.tell(0, &[]);
    job.hear(0);
    node.get(1, 8);
}
