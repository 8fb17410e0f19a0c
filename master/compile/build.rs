fn main() {
    // The bundled states are compiled in.
    println!("cargo::rerun-if-changed=../../states");
}
