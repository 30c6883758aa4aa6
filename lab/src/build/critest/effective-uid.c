// Installed as setuid root, to show whether a container may gain privileges.

#include <stdio.h>
#include <unistd.h>

int main(void) {
    printf("Effective uid: %d\n", geteuid());
}
