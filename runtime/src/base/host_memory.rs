//! How much memory this process may still take, and which limit says so. Only Linux tells.

use std::fmt;
use std::path::Path;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Room {
    pub bytes: u64,
    pub limit: Limit,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Limit {
    /// The memory that the machine or the card has.
    Hardware,
    Cgroup,
    AddressSpace,
    Data,
}

/// What follows "are free".
impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Limit::Hardware => "",
            Limit::Cgroup => " under the cgroup's limit, which a container or Slurm's --mem sets",
            Limit::AddressSpace => " under `ulimit -v`",
            Limit::Data => " under `ulimit -d`",
        })
    }
}

impl Room {
    /// Under the limit that binds.
    pub fn now() -> Option<Self> {
        System(Path::new("/")).room()
    }

    /// The kernel maps more than a cgroup may ever hold, and kills the process once it has touched too much of it.
    pub(crate) fn is_beyond_cgroup(bytes: u64) -> bool {
        System(Path::new("/")).is_beyond_cgroup(bytes)
    }
}

/// The folder that holds `proc` and `sys`.
struct System<'a>(&'a Path);

struct Cgroup {
    most: u64,
    /// Without the files that are cached, which give way.
    used: u64,
}

impl System<'_> {
    fn room(&self) -> Option<Room> {
        let kib = |file, name| Some(self.number(file, name)? * 1024);
        let under = |limit, name, held| {
            let bytes = self.number("proc/self/limits", name)?.saturating_sub(kib("proc/self/status", held)?);
            Some(Room { bytes, limit })
        };
        let own = [
            kib("proc/meminfo", "MemAvailable:").map(|bytes| Room { bytes, limit: Limit::Hardware }),
            under(Limit::AddressSpace, "Max address space", "VmSize:"),
            under(Limit::Data, "Max data size", "VmData:"),
        ];
        let left =
            |group: Cgroup| Room { bytes: group.most.saturating_sub(group.used), limit: Limit::Cgroup };
        own.into_iter().flatten().chain(self.cgroups().into_iter().map(left)).min()
    }

    fn is_beyond_cgroup(&self, bytes: u64) -> bool {
        let swap = self.number("proc/meminfo", "SwapTotal:").unwrap_or(0) * 1024;
        self.cgroups().iter().any(|group| bytes > group.most.saturating_add(swap))
    }

    /// Ours and those above it that have a limit, of either version.
    fn cgroups(&self) -> Vec<Cgroup> {
        let (own, mut groups) = (std::fs::read_to_string(self.0.join("proc/self/cgroup")), Vec::new());
        for line in own.unwrap_or_default().lines() {
            let [_, controllers, path] = line.splitn(3, ':').collect::<Vec<_>>()[..] else { continue };
            let (mount, most, used, stat) = match controllers {
                "" => ("sys/fs/cgroup", "memory.max", "memory.current", ""),
                "memory" => {
                    ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
                }
                _ => continue,
            };
            groups.extend(Path::new(path).ancestors().filter_map(|group| {
                let read =
                    |file, name: &str| self.number(&format!("{mount}{}/{file}", group.display()), name);
                let cached =
                    ["active", "inactive"].map(|list| read("memory.stat", &format!("{stat}{list}_file ")));
                let used = read(used, "").unwrap_or(0).saturating_sub(cached.into_iter().flatten().sum());
                Some(Cgroup { most: read(most, "")?, used })
            }));
        }
        groups
    }

    /// The first on the line that starts with `name`. `max` and `unlimited` are none.
    fn number(&self, file: &str, name: &str) -> Option<u64> {
        let text = std::fs::read_to_string(self.0.join(file)).ok()?;
        text.lines().find_map(|line| line.strip_prefix(name))?.split_whitespace().next()?.parse().ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Of a machine with 1,024,000 bytes free, and whether 6,000 are beyond its cgroup.
    fn check(files: &[(&str, &str)], bytes: u64, limit: Limit, beyond: bool) {
        let root = tempfile::tempdir().unwrap();
        let usual =
            [("proc/meminfo", "MemAvailable: 1000 kB"), ("proc/self/status", "VmSize: 2 kB\nVmData: 1 kB")];
        for (name, text) in usual.iter().chain(files) {
            let path = root.path().join(name);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
        let system = System(root.path());
        assert_eq!((system.room(), system.is_beyond_cgroup(6000)), (Some(Room { bytes, limit }), beyond));
    }

    #[test]
    fn the_least_of_the_limits_binds() {
        let limits = |text| [("proc/self/limits", text)];
        check(&limits("Max address space  unlimited  unlimited"), 1_024_000, Limit::Hardware, false);
        check(
            &limits("Max data size  9024  unlimited\nMax address space  9048  9999"),
            7000,
            Limit::AddressSpace,
            false,
        );
        check(
            &limits("Max data size  5024  unlimited\nMax address space  9048  9999"),
            4000,
            Limit::Data,
            false,
        );
    }

    #[test]
    fn a_cgroup_binds_from_above_and_its_cached_files_give_way() {
        let second = [
            ("proc/self/cgroup", "0::/job/step"),
            ("sys/fs/cgroup/job/step/memory.max", "max"),
            ("sys/fs/cgroup/job/memory.max", "5000"),
            ("sys/fs/cgroup/job/memory.current", "4000"),
            ("sys/fs/cgroup/job/memory.stat", "anon 1000\ninactive_file 2000\nactive_file 1000"),
        ];
        check(&second, 4000, Limit::Cgroup, true);
        // A container sees its own group at the root.
        let first = [
            ("proc/self/cgroup", "5:cpu:/other\n4:memory:/docker/1f"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "8000"),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", "3000"),
            ("sys/fs/cgroup/memory/memory.stat", "inactive_file 1\ntotal_inactive_file 500"),
        ];
        check(&first, 5500, Limit::Cgroup, false);
    }
}
