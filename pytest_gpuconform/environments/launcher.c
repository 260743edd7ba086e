/* Stands in for a program that the kernel cannot start by itself, where there is no binfmt_misc.
 *
 * It runs the command in the file SELF.words, whose words each end in a zero byte, with its own arguments appended.
 * It is linked statically and hands the loader's variables to qemu's guest alone: they name aarch64 libraries,
 * and every x86_64 program on the way, a shell included, would complain of them. */
#define _GNU_SOURCE
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { CANNOT_START = 127 };

static void pass_loader_variables_to_guest(void) {
    const char *names[] = {"LD_PRELOAD", "LD_LIBRARY_PATH"};
    char *settings = NULL;
    for (size_t n = 0; n < sizeof names / sizeof *names; n++) {
        const char *value = getenv(names[n]);
        if (!value || strchr(value, ',')) continue; /* qemu splits at commas. */
        if (asprintf(&settings, "%s%s%s=%s", settings ? settings : "", settings ? "," : "", names[n], value) < 0)
            exit(CANNOT_START);
        unsetenv(names[n]);
    }
    if (settings) setenv("QEMU_SET_ENV", settings, 1);
}

int main(int argc, char **argv) {
    char self[PATH_MAX], *name;
    ssize_t length = readlink("/proc/self/exe", self, sizeof self);
    if (length < 0 || asprintf(&name, "%.*s.words", (int)length, self) < 0) return CANNOT_START;
    FILE *file = fopen(name, "re");
    if (!file) {
        perror(name);
        return CANNOT_START;
    }
    char **command = NULL, *word = NULL;
    size_t count = 0, capacity = 0;
    for (; getdelim(&word, &capacity, '\0', file) > 0; word = NULL) {
        if (!(command = realloc(command, (count + 1 + argc) * sizeof *command))) return CANNOT_START;
        command[count++] = word;
    }
    if (!command) return CANNOT_START;
    memcpy(command + count, argv + 1, argc * sizeof *command); /* With the closing NULL. */
    pass_loader_variables_to_guest();
    /* Python finds its environment by this name. Under its own name, the launcher is given the program to run. */
    if (strcmp(basename(name), "launch.words")) setenv("QEMU_ARGV0", argv[0], 1);
    execv(command[0], command);
    perror(command[0]);
    return CANNOT_START;
}
