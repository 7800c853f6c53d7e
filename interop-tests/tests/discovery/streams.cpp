// Prints where each device is, and the state of its port.
#include <filesystem>
#include <fstream>
#include <iostream>

int main() {
    namespace fs = std::filesystem;
    for (auto &device : fs::directory_iterator("/sys/class/infiniband"))
        for (auto &file : fs::recursive_directory_iterator(device))
            if (file.path().filename() == "state" && file.is_regular_file())
                std::cout << fs::canonical(device).string() << ' '
                          << std::ifstream(file.path()).rdbuf();
}
