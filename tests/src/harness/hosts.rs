//! Network namespaces: one around each case, and test hosts inside it.
//!
//! Soft-RoCE works only in the first namespace. There a host is a device with its own link.

use std::os::fd::AsFd;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustix::mount::{MountFlags, MountPropagationFlags as Propagation, mount, mount_change};
use rustix::process::{getegid, geteuid, getppid};

/// How many hosts `tests/rdma/hosts` makes.
const DEVICES: usize = 4;

static ARE_DEVICES: AtomicBool = AtomicBool::new(false);

/// Runs a command whose words have no spaces.
#[track_caller]
pub fn run(command: &str) {
    let mut words = command.split(' ');
    let status = Command::new(words.next().unwrap()).args(words).status();
    assert!(status.is_ok_and(|status| status.success()), "`{command}` failed");
}

fn unshare(flags: i32) {
    // SAFETY: the call takes no pointer, and no flag here touches the descriptor table.
    let outcome = unsafe { libc::unshare(flags) };
    assert_eq!(outcome, 0, "cannot make a namespace: {}", std::io::Error::last_os_error());
}

/// Gives this process an empty `/dev/shm`.
fn isolate_files() {
    unshare(libc::CLONE_NEWNS);
    mount_change("/", Propagation::PRIVATE | Propagation::REC).unwrap();
    mount("tmpfs", "/dev/shm", "tmpfs", MountFlags::empty(), None).unwrap();
}

/// Has the hosts be those of `tests/rdma/hosts`, and plugs in what an earlier case left out.
pub fn use_devices() {
    ARE_DEVICES.store(true, Relaxed);
    isolate_files();
    (0..DEVICES).for_each(|number| plug(number, true));
}

/// Leaves this process with loopback alone and an empty `/dev/shm`.
pub fn isolate(network: bool) {
    let (user, group) = (geteuid(), getegid());
    if !user.is_root() && network {
        unshare(libc::CLONE_NEWUSER);
        std::fs::write("/proc/self/setgroups", "deny").unwrap();
        std::fs::write("/proc/self/uid_map", format!("0 {} 1", user.as_raw())).unwrap();
        std::fs::write("/proc/self/gid_map", format!("0 {} 1", group.as_raw())).unwrap();
    }
    if network {
        unshare(libc::CLONE_NEWNET);
        isolate_files();
        mount("sysfs", "/sys", "sysfs", MountFlags::empty(), None).ok();
        run("ip link set lo up");
    }
}

/// Makes the switches that test hosts plug into, in the case's own namespace.
pub fn make_switch() {
    (0..2).for_each(|link| run(&format!("ip link add name switch{link} up type bridge")));
}

/// Moves this rank to a host of its own, whose `eth0` is on the first switch with the address
/// 10.9.0.N and, for a second rail, 10.9.1.N.
pub fn become_host(number: usize) {
    if ARE_DEVICES.load(Relaxed) { choose_device(number) } else { make_host(number, 1) }
}

fn choose_device(number: usize) {
    super::process::set_env("FI_VERBS_IFACE", &format!("10.9.0.{}/32", number + 1));
}

/// The same, but the second rail is `eth1`, on the second switch.
pub fn become_host_with_two_links(number: usize) {
    make_host(number, 2);
}

fn make_host(number: usize, links: usize) {
    let outside = getppid().unwrap().as_raw_nonzero();
    unshare(libc::CLONE_NEWNET);
    run("ip link set lo up");
    for link in 0..links {
        let port = format!("port{number}-{link}");
        run(&format!("ip link add name eth{link} up type veth peer name {port} netns {outside}"));
        run(&format!("nsenter -t {outside} -n ip link set {port} master switch{link} up"));
    }
    for rail in 0..2 {
        run(&format!("ip address add 10.9.{rail}.{}/24 dev eth{}", number + 1, rail % links));
    }
    choose_rails(number);
    // The kernel notices the carrier a moment later, and until then the interface ranks last.
    while !weft_api::ip::interfaces().unwrap()[..links].iter().all(|it| it.name.starts_with("eth"))
    {
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
}

/// Moves this rank to the host that another process has made.
pub fn join_host(number: usize, founder: rustix::process::Pid) {
    if ARE_DEVICES.load(Relaxed) {
        return choose_device(number);
    }
    let namespace = std::fs::File::open(format!("/proc/{}/ns/net", founder.as_raw_nonzero()));
    rustix::thread::move_into_link_name_space(namespace.unwrap().as_fd(), None).unwrap();
    choose_rails(number);
}

fn choose_rails(number: usize) {
    super::process::set_env("FI_OFI_MRAIL_ADDR", &format!("10.9.0.{0},10.9.1.{0}", number + 1));
}

/// Unplugs this rank's host from the switch, so that its packets vanish, or plugs it in again.
pub fn plug(number: usize, connected: bool) {
    plug_link(number, 0, connected);
}

/// The same for one of its links.
pub fn plug_link(number: usize, link: usize, connected: bool) {
    let outside = getppid().unwrap().as_raw_nonzero();
    let master = if connected { format!("master switch{link}") } else { "nomaster".into() };
    run(&format!("nsenter -t {outside} -n ip link set port{number}-{link} {master}"));
}

/// How many bytes this rank's host has sent on one of its links.
pub fn bytes_sent(link: usize) -> usize {
    let table = std::fs::read_to_string("/proc/thread-self/net/dev").unwrap();
    let (_, counts) = table.split_once(&format!("eth{link}:")).unwrap();
    counts.split_whitespace().nth(8).unwrap().parse().unwrap()
}
