//! What the compiler tells somebody who gives an operand of the wrong type.

#[test]
fn a_wrong_operand_is_told_what_would_fit_and_of_no_private_trait() {
    let test = std::env::current_exe().unwrap();
    let folder = test.parent().unwrap();
    let files = std::fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let is_library = |name: &str| name.starts_with("libnftwire-") && name.ends_with(".rlib");
    // The tests of upgrades leave a release's build in the same folder.
    let our_root = concat!(env!("CARGO_MANIFEST_DIR"), "/src/lib.rs");
    let library = files
        .filter(|path| is_library(&path.file_name().unwrap().to_string_lossy()))
        .filter(|path| String::from_utf8_lossy(&std::fs::read(path).unwrap()).contains(our_root))
        .max_by_key(|path| path.metadata().unwrap().modified().unwrap())
        .unwrap();
    let cases = [
        (
            "tcp::DPORT.eq(\"80\")",
            "use a `u16`, an inclusive range of them",
        ),
        (
            "ip::SADDR.eq([80_u16])",
            "a field of type `Ipv4Addr` cannot be compared with",
        ),
        (
            "Rule::new().set(meta::MARK, ip::SADDR)",
            "or another `Expr<u32>`",
        ),
        (
            "Rule::new().dnat(\"10.0.0.1\")",
            "use an address, an inclusive range of addresses",
        ),
        ("Set::new(\"s\", 80_u16)", "use a field such as `ip::SADDR`"),
        (
            "Set::new(\"s\", (ip::SADDR, 80_u16))",
            "use a field such as `ip::SADDR`",
        ),
        (
            "payload::at::<i8>(nftwire::Base::Link, 0)",
            "fields are unsigned numbers",
        ),
        (
            "Table::new(Family::Ip, \"t\").get(&\"c\")",
            "use what `add_chain`",
        ),
    ];
    let body: String = cases
        .iter()
        .map(|case| format!("let _ = {};\n", case.0))
        .collect();
    let arguments = [
        "--edition=2024",
        "--emit=metadata=-",
        &format!("-Ldependency={}", folder.display()),
        &format!("--extern=nftwire={}", library.display()),
        "-",
    ];
    let source = format!("use nftwire::prelude::*;\nfn main() {{\n{body}}}");
    let errors = testkit::try_run("rustc", &arguments, &source).unwrap_err();
    for (code, advice) in cases {
        let mut about_it = errors.split("\nerror").filter(|it| it.contains(code));
        assert!(about_it.any(|it| it.contains(advice)), "{code}\n{errors}");
    }
    for private in [
        "Compared",
        "Computes",
        "Plain",
        "Pack",
        "Held",
        "Select",
        "Target",
        "Addresses",
        "Ports",
    ] {
        let mut words = errors.split(|it: char| !it.is_alphanumeric());
        assert!(!words.any(|word| word == private), "{private}\n{errors}");
    }
}
