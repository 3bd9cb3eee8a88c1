//! How much memory the process can count on.

use std::path::Path;

/// The host's, or the least limit of the control groups that the process is in.
pub fn available() -> usize {
    let host = rustix::system::sysinfo();
    let memberships = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let read = |file: &Path| std::fs::read_to_string(Path::new("/sys/fs/cgroup").join(file)).ok();
    limits(&memberships, read).fold(host.totalram as usize * host.mem_unit as usize, usize::min)
}

/// A group is bound by its ancestors. In a container only the last of those may be there.
fn limits(
    memberships: &str,
    read: impl Fn(&Path) -> Option<String>,
) -> impl Iterator<Item = usize> {
    let groups = memberships.lines().filter_map(|line| {
        let (controllers, group) = line.split_once(':')?.1.split_once(":/")?;
        match controllers {
            "" => Some(("", group, "memory.max")),
            _ if controllers.split(',').any(|it| it == "memory") => {
                Some((controllers, group, "memory.limit_in_bytes"))
            }
            _ => None,
        }
    });
    let files = groups.flat_map(|(mount, group, file)| {
        Path::new(group).ancestors().map(move |group| Path::new(mount).join(group).join(file))
    });
    files.filter_map(move |file| read(&file)?.trim().parse().ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn limits_come_from_each_ancestor_in_both_versions() {
        let read = |file: &Path| match file.to_str()? {
            "slurm/job/step/memory.max" => Some("max\n".to_owned()),
            "slurm/job/memory.max" => Some("4096\n".to_owned()),
            "memory/memory.limit_in_bytes" => Some("8192\n".to_owned()),
            _ => None,
        };
        let found = |memberships| limits(memberships, read).collect::<Vec<_>>();
        assert_eq!(found("0::/slurm/job/step\n"), [4096]);
        assert_eq!(found("5:cpu,cpuacct:/slurm/job\n4:memory:/docker/a:b\n0::/\n"), [8192]);
    }
}
