"""PID 1 of every gVisor sandbox. Standard library only, and all imports happen at start."""
