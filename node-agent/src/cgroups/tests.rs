use super::*;

#[test]
fn a_host_process_is_straight_beneath_the_agent_in_each_hierarchy() {
    let mount = tempfile::tempdir().unwrap();
    let hierarchy = |controller: &str, agent_cgroup: &str| {
        let mount = mount.path().join(controller);
        fs::create_dir_all(mount.join(&agent_cgroup[1..])).unwrap();
        Hierarchy {
            mount: mount.to_str().unwrap().into(),
            root: "/".into(),
            controllers: vec![controller.into()],
            unified: false,
            agent_cgroup: agent_cgroup.into(),
        }
    };
    let hierarchies =
        vec![hierarchy("cpu", "/"), hierarchy("memory", "/a/b"), hierarchy("freezer", "/")];
    let mut cgroup = Cgroup { hierarchies, path: "/a/b/pod".into() };
    assert!(cgroup.holds("1:cpu:/a/b/pod/container\n"));

    cgroup.keep_only_what_is_used(false, false);
    cgroup.create().unwrap();
    let exists = |path| mount.path().join(path).exists();
    assert_eq!(
        ["cpu/pod", "memory/a/b/pod", "cpu/a", "freezer/pod"].map(exists),
        [true, true, false, false]
    );
    let memberships =
        ["2:memory:/a/b/pod\n", "1:cpu:/pod\n", "1:cpu:/pod2\n", "1:cpu:/other/pod\n"];
    assert_eq!(memberships.map(|text| cgroup.holds(text)), [true, true, false, false]);
    assert!(cgroup.try_remove());
    assert_eq!(["cpu/pod", "memory/a/b/pod", "memory/a/b"].map(exists), [false, false, true]);
}

/// A plain folder stands in for the cgroup file system, since a machine that has its controllers in
/// version 1 cannot also have them in version 2.
#[test]
fn version_2_gets_its_own_files_and_units() {
    let mount = tempfile::tempdir().unwrap();
    let hierarchy = Hierarchy {
        mount: mount.path().to_str().unwrap().into(),
        root: "/".into(),
        controllers: ["cpu", "cpuset", "memory", "pids"].map(String::from).into(),
        unified: true,
        agent_cgroup: "/".into(),
    };
    let cgroup = Cgroup { hierarchies: vec![hierarchy], path: "/pod".into() };
    cgroup.create().unwrap();
    let pin = Pin { cpus: "4,5".into(), node: 1 };
    let limits = Limits {
        requested_millicores: 1_000,
        millicores: Some(1_500),
        memory_bytes: Some(1 << 30),
        pin: Some(&pin),
    };
    cgroup.limit(&limits).unwrap();
    let written = ["cpu.weight", "cpu.max", "memory.max", "cpuset.cpus", "cpuset.mems", "pids.max"]
        .map(|file| fs::read_to_string(mount.path().join("pod").join(file)).unwrap());
    assert_eq!(written, ["39", "150000 100000", "1073741824", "4,5", "1", "32768"]);

    for (events, expected) in
        [("oom 1\noom_kill 0\n", false), ("oom 1\noom_kill 2\noom_group_kill 0\n", true)]
    {
        fs::write(mount.path().join("pod/memory.events"), events).unwrap();
        assert_eq!(cgroup.ran_out_of_memory(), expected);
    }
}
