//! The command line.

use std::time::Duration;

pub const USAGE: &str = "\
usage: conformance [OPTION]... [WORD]...
Runs the cases whose names contain a WORD, or all. FI_HOOK, FI_PROVIDER_PATH and the other
settings pass through.

  -p, --provider NAME[/msg|/dgram]  test this provider, instead of all that need no device; repeatable
      --complete         fail, not skip, where a provider that is named here lacks a feature
      --skip WORD        leave out the cases whose names contain it; repeatable
      --memory KIND[,KIND]  where the buffers of even and of odd ranks live [host]
      --callers-keys     choose each region's key, and reach it by offset, instead of as RDMA clients do
      --largest BYTES    leave out longer transfers
      --brief            leave out floods and the longest transfers, except on shm and tcp
      --ordinary-user    run with `ulimit -n 1024`, and without root unless the case needs it
      --crowd RANKS      how many processes meet in `every_rank_reaches_all` [24]
      --this-network     stay in the caller's network namespace, which has the device
      --device-hosts     run only the cases that need hosts, on the RDMA devices that tests/rdma/hosts makes
      --patience SECONDS how long one step may take [20]
      --soak SECONDS     run the soak for that long on each provider, instead of the cases
  -j, --jobs COUNT       how many busy cases run at once [2]
  -v, --verbose          print each case, its times and its output
      --page NAME        print the generated part of docs/NAME.md (features, settings) and stop
      --list             print the cases and stop";

#[derive(Clone, Debug)]
pub struct Options {
    pub providers: Vec<String>,
    pub complete: bool,
    pub words: Vec<String>,
    pub skipped_words: Vec<String>,
    pub memory: Vec<String>,
    pub callers_keys: bool,
    pub largest: usize,
    pub brief: bool,
    pub ordinary_user: bool,
    pub crowd: usize,
    pub this_network: bool,
    pub device_hosts: bool,
    pub patience: Duration,
    pub soak: Option<Duration>,
    pub jobs: usize,
    pub verbose: bool,
    pub page: Option<String>,
    pub list: bool,
}

impl Options {
    pub fn parse() -> Result<Self, Box<dyn std::error::Error>> {
        let mut line = pico_args::Arguments::from_env();
        let memory: String = line.opt_value_from_str("--memory")?.unwrap_or("host".into());
        let mut options = Self {
            providers: line.values_from_str(["-p", "--provider"])?,
            complete: line.contains("--complete"),
            words: Vec::new(),
            skipped_words: line.values_from_str("--skip")?,
            memory: memory.split(',').map(|kind| kind.trim().to_lowercase()).collect(),
            callers_keys: line.contains("--callers-keys"),
            largest: line.opt_value_from_str("--largest")?.unwrap_or(usize::MAX),
            brief: line.contains("--brief"),
            ordinary_user: line.contains("--ordinary-user"),
            crowd: line.opt_value_from_str("--crowd")?.unwrap_or(24),
            this_network: line.contains("--this-network"),
            device_hosts: line.contains("--device-hosts"),
            patience: Duration::from_secs(line.opt_value_from_str("--patience")?.unwrap_or(20)),
            soak: line.opt_value_from_str("--soak")?.map(Duration::from_secs),
            jobs: line.opt_value_from_str(["-j", "--jobs"])?.unwrap_or(2).max(1),
            verbose: line.contains(["-v", "--verbose"]),
            page: line.opt_value_from_str("--page")?,
            list: line.contains("--list"),
        };
        options.words = line.finish().iter().map(|word| word.to_string_lossy().into()).collect();
        match options.words.iter().find(|word| word.starts_with('-')) {
            Some(unknown) => Err(format!("there is no option {unknown}").into()),
            None => Ok(options),
        }
    }

    pub fn selects(&self, case: &str) -> bool {
        let within = |word: &String| case.contains(word.as_str());
        (self.words.is_empty() || self.words.iter().any(within))
            && !self.skipped_words.iter().any(within)
    }
}
